"""`sweep`: run a job for each combination of some values, and rank the results."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from muster.errors import BadRequest
from muster.wire import limits
from muster.wire.base import Interval, Line, Params, Reply, Result
from muster.wire.fields import with_field
from muster.wire.jobs import State
from muster.wire.kinds.evaluate import EvaluateParams
from muster.wire.metrics import direction_of, unknown_direction, with_direction
from muster.wire.redaction import redact_json
from muster.wire.specs import Direction, KindSpec

if TYPE_CHECKING:
    from muster.wire.requests import JobRequest

_PATTERN = re.compile(r"((?:hf:|exported:)?(?i:job)://([^/]+)/)(.+?)/?")
_OF_THE_MODEL = re.compile(r"params\.(model|model_args|revision|weights|weights_key|adapter|dtype)\b|resources\b")


class Pattern(NamedTuple):
    """Stands for some of a job's artifacts, their folders, or its checkpoints."""

    prefix: str
    """What goes before a name that matches."""
    job_id: str
    glob: str


class Cell(NamedTuple):
    """One combination of the matrix's values."""

    values: dict[str, JsonValue]
    """By field, without their secrets."""
    request: dict[str, Any]


class SweepParams(Params):
    job: dict[str, JsonValue]
    """A request, as `POST /v1/jobs` takes it. It may leave out the fields that `matrix` gives."""
    matrix: dict[Annotated[Line, Field(pattern=r"^[^.]+(\.[^.]+){0,15}$")], JsonValue] = Field(
        min_length=1, max_length=16
    )
    """For each dotted field of the request, a list of values, or a pattern such as `job://ID/epoch*.safetensors`."""
    metric: Line | None = None
    """What ranks the jobs, perhaps with `:higher` or `:lower` after it. By default, an evaluation's main metric."""

    @cached_property
    def patterns(self) -> dict[str, Pattern]:
        found = (
            (field, _PATTERN.fullmatch(values)) for field, values in self.matrix.items() if isinstance(values, str)
        )
        return {field: Pattern(*match.groups()) for field, match in found if match}

    def cells(self, matches: Mapping[str, Sequence[str]] = {}) -> Iterator[Cell]:
        """Yield the combinations. A pattern without `matches` stands for itself. Raises `ValueError` for too many.

        Fields that choose the model change least often, so that a gang loads each model once.
        """
        axes = {field: matches.get(field) or _listed(values) for field, values in self.matrix.items()}
        count = math.prod(map(len, axes.values()))
        if count > limits.SWEEP_JOBS:
            raise ValueError(f"`matrix` makes {count:,} jobs, which is over the limit of {limits.SWEEP_JOBS:,}")
        size = len(json.dumps(self.job)) + sum(len(json.dumps(values)) / len(values) for values in axes.values())
        if count * size > limits.SWEEP_BYTES:
            raise ValueError(f"the requests of its jobs are over the limit of {limits.SWEEP_BYTES >> 20} MiB together")
        fields = sorted(axes, key=lambda field: not _OF_THE_MODEL.match(field))
        sweep = {"params": {"job": self.job, "matrix": {field: list(values) for field, values in axes.items()}}}
        shown = redact_json(sweep)["params"]["matrix"]
        for combination in product(*(zip(axes[field], shown[field], strict=True) for field in fields)):
            chosen, request = dict(zip(fields, combination, strict=True)), self.job
            for field in sorted(fields, key=len):  # A field within another is set after it.
                request = with_field(request, field, chosen[field][0])
            yield Cell({field: chosen[field][1] for field in axes}, request)

    @cached_property
    def requests(self) -> "list[JobRequest[Params]]":
        """Those of its jobs, where each pattern stands for one."""
        return list(map(parsed, self.cells()))

    def uris(self) -> dict[str, str]:
        return self._uris

    def named_jobs(self) -> dict[str, bool]:
        return self._named_jobs

    @cached_property
    def _uris(self) -> dict[str, str]:
        distinct = {(param, uri): None for each in self.requests for param, uri in each.params.uris().items()}
        return {f"job.params.{param} ({number})": uri for number, (param, uri) in enumerate(distinct, 1)}

    @cached_property
    def _named_jobs(self) -> dict[str, bool]:
        """A sweep waits for the jobs that all its own need. The failure of another costs only some rows."""
        parents = [set(each.parents()) for each in self.requests]
        awaited = set.intersection(*parents) | {each.job_id for each in self.patterns.values()}
        return {job_id: job_id in awaited for job_id in sorted(awaited.union(*parents))}

    def runs_user_code(self) -> bool:
        return any(each.params.runs_user_code() for each in self.requests)

    @field_validator("job")
    @classmethod
    def _has_params(cls, job: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if not isinstance(job.get("params", {}), dict):
            raise ValueError("its `params` must be a mapping")
        return job

    @field_validator("matrix")
    @classmethod
    def _has_lists_or_patterns(cls, matrix: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for field, values in matrix.items():
            if not (isinstance(values, str) and _PATTERN.fullmatch(values)) and not (
                isinstance(values, list) and values
            ):
                raise ValueError(f"{field} needs a list of values, or a pattern such as job://ID/epoch*.safetensors")
            if len({json.dumps(each, sort_keys=True) for each in _listed(values)}) < len(_listed(values)):
                raise ValueError(f"{field} lists a value twice")
        return matrix

    @model_validator(mode="after")
    def _makes_jobs_that_its_metric_ranks(self) -> Self:
        all_params = [each.params for each in self.requests]
        if not self.metric:
            return self
        name, direction = with_direction(self.metric)
        for params in all_params:
            if isinstance(params, EvaluateParams):
                params.check_metric(name)
                direction = direction or direction_of(name, params.task_spec, params.directions)
        if not (direction or direction_of(name)):
            raise ValueError(f"`metric`: {unknown_direction(name)}")
        return self


def parsed(cell: Cell) -> "JobRequest[Params]":
    """Return the cell's request, or raise `ValueError` with its values and its mistakes."""
    from muster.wire.requests import parse_job  # It imports every kind.

    if cell.request.get("kind") == SPEC.name:
        raise ValueError("`job` cannot be a sweep itself; give `matrix` more fields")
    try:
        return parse_job(cell.request)
    except BadRequest as refusal:
        mistakes = "; ".join(f"job.{each.field}: {each.message}" for each in refusal.problem.errors)
        raise ValueError(f"with {json.dumps(cell.values, ensure_ascii=False):.300}, {mistakes}") from None


def _listed(values: JsonValue) -> Sequence[JsonValue]:
    return values if isinstance(values, list) else [values]


class SweepRow(Reply):
    job: str
    values: dict[str, JsonValue]
    """By field of the matrix."""
    state: State
    metrics: dict[str, int | float | None] = {}
    intervals: dict[str, Interval | None] = {}
    p_value: float | None = None
    """Of its paired difference from the best row, multiplied by the number of pairs of rows."""
    tied_with_best: bool | None = None
    """Whether it cannot be told from the best row, at the level of 5%. It is null where they cannot be compared."""
    error: str | None = None


class SweepResult(Result):
    metric: str | None
    better: Direction | None
    """Without it, the rows are in the order in which their jobs were made."""
    rows: list[SweepRow]
    """The best comes first, and those that did not succeed come last."""
    best: SweepRow
    """The first row."""
    warnings: list[str] = []


SPEC = KindSpec(
    name="sweep",
    params=SweepParams,
    result=SweepResult,
    implementation="muster_service.controllers.sweep:Sweep",
    runs_on="controller",
    examples={
        "sweep two models in two precisions, for the faster": {
            "job": {"kind": "analyze", "params": {"measure": True}},
            "matrix": {
                "params.model": ["timm:resnet18.a1_in1k", "timm:resnet50.a1_in1k"],
                "params.dtype": ["float32", "bfloat16"],
            },
            "metric": "measured.latency_ms.p50:lower",
        }
    },
)
