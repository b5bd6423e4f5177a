"""`netcheck`: time and verify collectives on a gang."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from muster.wire.base import Params, Reply, Result
from muster.wire.specs import KindSpec

Op = Literal["all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "all_to_all", "send"]


class NetcheckParams(Params):
    ops: list[Op] = Field(list(get_args(Op)), min_length=1, max_length=16)
    sizes: list[Annotated[int, Field(ge=4, le=2**34, multiple_of=4)]] = Field(
        [2**10, 2**20, 2**24], min_length=1, max_length=64
    )
    """Bytes of float32 values, as nccl-tests defines an operation's size."""
    iterations: int = Field(10, ge=1, le=1_000_000_000)
    warmup: int = Field(2, ge=0, le=1_000_000)

    def wants_gpu(self) -> bool:
        return True


class Measurement(Reply):
    op: str
    bytes: int
    seconds: float
    """Of one call, on the slowest rank."""
    algorithm_gb_per_s: float
    bus_gb_per_s: float


class NetcheckResult(Result):
    measurements: list[Measurement]
    correct: bool
    slow_ranks: list[int]
    slow_nodes: list[str]
    """By address."""


SPEC = KindSpec(
    name="netcheck",
    params=NetcheckParams,
    result=NetcheckResult,
    implementation="muster_workers.kinds.netcheck.kind:Netcheck",
    preemptible=False,
    examples={"netcheck": {"ops": ["all_reduce"], "sizes": [1024, 1048576]}},
)
