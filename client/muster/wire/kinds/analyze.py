"""`analyze`: count a model's operations and parameters."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from muster.wire.base import Line, Reply, Request, Result, added_field, text_or_other
from muster.wire.gpus import GpuMemory, GpuName
from muster.wire.models import ModelParams
from muster.wire.specs import KindSpec

DEFAULT_SEQUENCE_LENGTH = 128

Dtype = Literal["float32", "float16", "bfloat16", "float64", "int64", "int32", "uint8", "bool"]
Extent = Annotated[int, Field(ge=1, le=2**31)]
Names = Annotated[list[Line], Field(max_length=1000)]
Optimizer = Literal["adam", "sgd_momentum", "sgd"]


class InputSpec(Request):
    shape: list[Extent] = Field(max_length=16)
    dtype: Dtype = "float32"
    name: Line | None = None
    """The argument of `forward` that takes it. Unnamed inputs are passed in order."""

    @model_validator(mode="before")
    @classmethod
    def _ids_are_integers(cls, fields: Any) -> Any:
        names_ids = isinstance(fields, dict) and str(fields.get("name")).endswith("_ids")
        return {"dtype": "int64"} | fields if names_ids else fields


class OnePassParams(ModelParams):
    """The params of a kind that runs a model once, on rank 0."""

    batch_size: Extent = 1
    sequence_length: Extent = DEFAULT_SEQUENCE_LENGTH
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    """Casts the model, and its floating-point inputs."""

    def most_useful_workers(self) -> int:
        return 1


class AnalyzeParams(OnePassParams):
    inputs: list[InputSpec] | None = Field(None, min_length=1, max_length=64)
    """Inferred from the model if left out."""
    find: Line | None = None
    """Lists the modules whose names end in this."""
    highlight: Names = []
    """Marks modules in the graph: by a part of the name or type, or by a pattern with `*`."""
    graph_depth: int | None = Field(None, ge=1, le=64)
    normalization_types: Names = []
    """Names of further classes that count as normalisation."""
    freeze_fraction: float | None = Field(None, ge=0, le=1)
    """Plans a fine-tuning, with leading parameters frozen up to this share."""
    trainable: Names = []
    """Prefixes of the names of parameters to train all the same."""
    optimizer: Optimizer = "adam"
    autocast: Literal["float16", "bfloat16"] | None = added_field(None)
    """Plans a fine-tuning in mixed precision. The weights stay in `dtype`."""
    activation_checkpointing: bool = added_field(False)
    """Plans a fine-tuning that runs each repeated block again in the backward pass."""
    lora_rank: int | None = added_field(None, ge=1, le=4096)
    """Plans a fine-tuning of LoRA adapters on every linear layer but the head."""
    gpus: int | None = added_field(None, ge=1, le=2**20)
    """Plans a fine-tuning that is sharded over this many GPUs, as FSDP does. Each takes `batch_size` samples."""
    new_tokens: int = added_field(0, ge=0, le=2**31)
    """How many tokens the model generates after its input."""
    decoder_length: Extent | None = added_field(None)
    """The tokens that an encoder-decoder model's decoder is given. By default there are `sequence_length`."""
    gpu: Annotated[GpuName | GpuMemory, text_or_other(GpuName, GpuMemory)] | None = added_field(None)
    """The GPU that it should fit on: a name as in `accelerator_type`, such as `L4`, or `{memory_gb}`."""
    measure: bool = False
    """Time the model on the job's device."""

    @model_validator(mode="after")
    def _has_one_adapter(self) -> Self:
        if self.lora_rank and self.adapter:
            raise ValueError("`lora_rank` plans new adapters; to plan for `adapter` itself, give `freeze_fraction` 0")
        if self.decoder_length and self.inputs:
            raise ValueError("`decoder_length` shapes inferred inputs, so it cannot go with `inputs`")
        return self

    @property
    def plans_fine_tuning(self) -> bool:
        options = (self.trainable, self.autocast, self.activation_checkpointing, self.lora_rank, self.gpus)
        return self.freeze_fraction is not None or any(options)

    def wants_gpu(self) -> bool:
        return self.measure


class AnalyzedInput(Reply):
    shape: list[int]
    dtype: str
    name: str | None = None


class ParameterCounts(Reply):
    total: int
    """Tied weights count once. Those that quantised layers have packed are among them."""
    active: int | None
    """Without the experts that one token is not sent to. Null if the routing could not be told."""
    trainable: int
    buffers: int
    normalization: int


class FoundModule(Reply):
    name: str
    type: str
    macs: int
    parameters: int
    output_shapes: list[list[int]]


class TrainingMemory(Reply):
    """The memory of one step of fine-tuning, in bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    temporary: int = added_field(0)
    """What the step's peak needs beyond the other parts: the loss, the optimizer's own work, gathered weights."""
    total: int


class GpuSize(Reply):
    name: str | None
    memory_bytes: int
    usable_bytes: int
    """What tensors may take, after the room for the CUDA context and the allocator."""


class FitsOnGpu(Reply):
    """These are given with the param `gpu`."""

    fits: bool | None = added_field(None)
    max_batch_size: int | None = added_field(None)
    advice: list[str] = added_field([])
    """Changes with which it would fit, if it does not."""


class Inference(FitsOnGpu):
    weights_bytes: int
    activation_bytes: int
    """What the peak needs beyond the weights and the KV cache."""
    kv_cache_bytes: int
    """For `batch_size` sequences of `sequence_length` + `new_tokens`. It is 0 for a model that generates nothing."""
    peak_bytes: int
    decode_macs_per_token: int | None
    """Of the last token of one sequence."""


class FineTuning(FitsOnGpu):
    trainable_share: float
    backward_flops: int
    flops: int
    """Of one step, forward and backward."""
    memory_bytes: TrainingMemory
    peak_bytes: int | None = None
    """Of a whole step on one GPU, with its loss. Results of the first release lack it."""


class Latency(Reply):
    p50: float
    p90: float
    p99: float


class Timing(Reply):
    device: str
    iterations: int
    latency_ms: Latency
    samples_per_s: float
    peak_memory_bytes: int


class FvcoreCount(Reply):
    total: int
    """What fvcore calls flops: its multiply-accumulates, plus estimates for normalisation and pooling."""
    unsupported_ops: dict[str, int]


class AnalyzeResult(Result):
    macs: int
    """Multiply-accumulates of matrix products, convolutions and full attention in one forward pass."""
    flops: int
    macs_by_operator: dict[str, int]
    parameters: ParameterCounts
    normalization_layers: int
    inputs: list[AnalyzedInput]
    output_shapes: list[list[int]]
    devices: list[str]
    """On which the model puts its parameters."""
    on_one_device: bool
    uncounted_ops: dict[str, int]
    """Calls of each operator that may hold matrix work and that no rule covers."""
    complete: bool
    fvcore: FvcoreCount | None
    fvcore_skipped: str | None = None
    found: list[FoundModule] | None = None
    gpu: GpuSize | None = added_field(None)
    inference: Inference | None = added_field(None)
    fine_tuning: FineTuning | None = None
    measured: Timing | None = None
    revision: str | None = None
    weights_key: str | None = None
    """The entry of the checkpoint that held the weights, if it wraps them."""
    weights_prefix: str | None = added_field(None)
    """What was stripped from their names."""
    adapter_sha256: str | None = added_field(None)
    """The hash of the PEFT adapter's config and weights, if there is one."""
    warnings: list[str] = []


SPEC = KindSpec(
    name="analyze",
    params=AnalyzeParams,
    result=AnalyzeResult,
    implementation="muster_workers.kinds.analyze.kind:Analyze",
    examples={
        "analyze": {"model": "torchvision:resnet50"},
        "will it fit": {"model": "hf:openai-community/gpt2", "new_tokens": 256, "lora_rank": 16, "gpu": "L4"},
    },
)
