"""`analyze`: count a model's operations and parameters."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from muster.wire.base import Line, Reply, Request, Result
from muster.wire.models import ModelParams

Dtype = Literal["float32", "float16", "bfloat16", "float64", "int64", "int32", "uint8", "bool"]
Extent = Annotated[int, Field(ge=1, le=2**31)]


class InputSpec(Request):
    shape: list[Extent] = Field(max_length=16)
    dtype: Dtype = "float32"
    name: Line | None = None
    """The argument of `forward` that takes it. Unnamed inputs are passed in order."""


class AnalyzeParams(ModelParams):
    spreads: ClassVar[bool] = False

    inputs: list[InputSpec] | None = Field(None, min_length=1, max_length=64)
    """Inferred from the model if left out."""
    batch_size: Extent = 1
    sequence_length: Extent = 128


class AnalyzedInput(Reply):
    shape: list[int]
    dtype: str
    name: str | None = None


class ParameterCounts(Reply):
    total: int
    """Tied weights count once."""
    trainable: int
    buffers: int
    normalization: int


class FvcoreCount(Reply):
    total: int
    """What fvcore calls flops: its multiply-accumulates, plus estimates for normalisation and pooling."""
    unsupported_ops: dict[str, int]


class AnalyzeResult(Result):
    macs: int
    """Multiply-accumulates of matrix products, convolutions and full attention in one forward pass."""
    flops: int
    parameters: ParameterCounts
    inputs: list[AnalyzedInput]
    uncounted_ops: dict[str, int]
    """Calls of each operator that may hold matrix work and that no rule covers."""
    complete: bool
    fvcore: FvcoreCount | None
    fvcore_skipped: str | None = None
    revision: str | None = None
    warnings: list[str] = []
