"""What a task implements. Its work is cut as samples, predict, score, summarize.

`Task.lister` lists the samples without a model. `prepare` and `predict` run the model and see no label. `score` sets
the predictions beside the labels, and `summarize` adds to the result once all samples are scored. The kind `predict`
calls `outputs` in place of those two.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from muster.wire.specs import Capability, Direction
from muster.wire.task_params import TaskParams
from muster_workers.base.blocks import Block
from muster_workers.interfaces.labels import unlabelled
from muster_workers.interfaces.listing import Contents, SampleLister
from muster_workers.interfaces.predictions_file import PredictionsFile
from muster_workers.interfaces.samples import Sample, content_hash
from muster_workers.interfaces.task_metrics import OWN_COLUMNS
from muster_workers.metrics.bounds import Array
from muster_workers.metrics.intervals import Estimate
from muster_workers.models.capabilities import Model, Prepared, Refused

if TYPE_CHECKING:  # The service imports a plug-in's module for its spec, and must not get torch with it.
    from muster_workers.interfaces.context import RankContext
    from muster_workers.models.backend import OpenOptions
    from muster_workers.models.user_code import UserCode

M = TypeVar("M", bound=Model)

Columns = Mapping[str, Any]
"""Columns of `predictions.parquet` by name, each a list or an array with a value for each sample of a batch."""

TRUNCATED = "#truncated"
"""A column of `Task.outputs` that is counted for the result, and not stored."""

_WORST_SHOWN = 12
_ROWS_HASHED_AT_ONCE = 2**14


class Predicted(NamedTuple):
    """What the model made of one batch."""

    samples: Sequence[Prepared]
    columns: Columns
    details: Any = None
    """Whatever else `Task.score` needs, such as the logits. It is not stored."""


class Unanswered(NamedTuple):
    """A sample that the model refused. It is skipped, as an unreadable one is, and never scored as wrong."""

    sample: Prepared
    reason: Refused


class Scores(NamedTuple):
    """The scores of all samples."""

    table: pa.Table
    """In the data's order, with the metrics' columns and `Task.summary_columns`."""
    fetch: Callable[[Sequence[int]], list[Sample]]
    """Reads again the samples at these rows of the table."""
    predictions: PredictionsFile
    """Reads whole rows, with the columns that the table lacks."""

    def worst(self, badness: Any) -> list[int]:
        """Return the rows for a report to show: those whose badness is highest, and above 0."""
        values = np.asarray(badness, float)
        return [int(row) for row in np.argsort(-values, kind="stable")[:_WORST_SHOWN] if values[row] > 0]

    def row(self, row: int) -> dict[str, Any]:
        return dict(self.table.slice(row, 1).to_pylist()[0])


@dataclass
class Summary:
    """What a task adds to the result and to the report."""

    report: Iterable[Block] = ()
    warnings: list[str] = field(default_factory=list)
    truncated: int = 0
    """How many texts were cut to the model's length."""
    estimates: dict[str, Estimate] = field(default_factory=dict)
    """Metrics that do not follow from the predictions' columns, and so cannot be compared."""
    estimates_on: Callable[[Array], dict[str, Estimate]] = lambda _: {}
    """Gives those metrics on a slice, from its rows of the table."""
    directions: dict[str, Direction] = field(default_factory=dict)
    """Of the metrics that the spec does not know."""
    versions: dict[str, str] = field(default_factory=dict)
    """Of the libraries that the task's scores depend on."""
    fields: dict[str, Any] = field(default_factory=dict)
    """Other fields of `EvaluateResult`."""


@dataclass(frozen=True)
class TaskContext:
    params: TaskParams
    contents: Contents
    classes: list[str] | None
    """The names that the param `classes` gives."""
    limit_advice: str
    """How to get more classes into the sample, if `limit` has cut the data."""
    code: "UserCode"
    rank: "RankContext"
    options: "OpenOptions"
    """Those with which the model was opened."""
    lister: SampleLister | None = None
    """The one that listed the samples, if this rank planned the job in this attempt."""


class Task(ABC, Generic[M]):
    """One is made on each rank, once the model is open. Only `prepare` and `predict` must be written."""

    lister: ClassVar[type[SampleLister]] = SampleLister
    prepares_slowly: ClassVar[bool] = False
    """Whether `prepare` is worth other threads, as decoding an image is."""
    counts: ClassVar[str] = "samples"
    """What the job's progress calls its samples."""

    def __init__(self, model: M, context: TaskContext) -> None:
        self.model = model
        self.context = context
        self.params = context.params
        self.args = context.params.parsed_task_args()

    @classmethod
    def for_data(cls, params: TaskParams, contents: Contents) -> "tuple[type[Task[Any]], Capability]":
        """Return the class that does the job and what it needs of its model, where those depend on the data."""
        return cls, params.task_spec.capability

    @classmethod
    def model_options(cls, args: Any) -> dict[str, Any]:
        """Return the fields of `OpenOptions` that follow from the task's arguments."""
        return {}

    @classmethod
    def sample_hash(cls, sample: Sample) -> int:
        """Return the number by which two jobs are known to have scored the same sample."""
        return content_hash(sample.label, sample.cells)

    @abstractmethod
    def prepare(self, sample: Sample) -> Any:
        """Turn a sample's cells into what `predict` takes. Raise `Unreadable` to have the sample skipped."""

    @abstractmethod
    def predict(self, samples: Iterable[Prepared]) -> Iterator[Predicted | Unanswered]:
        """Run the model on one unit's samples, and yield each once, in batches of any size and order."""

    def outputs(self, predicted: Predicted) -> Columns:
        """Return the batch's columns for the kind `predict`. Their types must not depend on the batch."""
        return predicted.columns

    def preprocessing(self) -> dict[str, Any] | None:
        """Return what `provenance.preprocessing` says."""
        return None

    def prompting(self) -> dict[str, Any]:
        """Return what `provenance.prompting` says. It is asked last."""
        return {}

    def read_label(self, sample: Sample) -> Any:
        """Return the label as `score` wants it. Raise `Unreadable` to have the sample skipped."""
        if "label" in self.params.task_spec.roles and sample.label in ("", None):
            raise unlabelled("")
        return sample.label

    def score(self, predicted: Predicted, labels: Sequence[Any]) -> Columns:
        """Return the batch's columns of `predictions.parquet`: the predictions, and how good each is."""
        return predicted.columns

    def score_together(self, read: Callable[[Sequence[str]], pa.Table]) -> pa.Table | None:
        """Return more columns for the predictions, if they depend on all samples at once. It runs on rank 0.

        `read` gives the named columns of all scored samples, in order.
        """
        return None

    def summarize(self, scores: Scores) -> Summary:
        """Add to the result, and save the task's own artifacts. It runs on rank 0."""
        return Summary()

    def summary_columns(self, schema: pa.Schema) -> list[str]:
        """Return the columns that `summarize` and `hashed` need. Rank 0 holds them in memory."""
        return [name for name in schema.names if name not in OWN_COLUMNS]

    def hashed(self, table: pa.Table) -> Iterator[bytes]:
        """Yield what `predictions_sha256` covers."""
        for name in sorted(["index", *self.summary_columns(table.schema)]):
            yield json.dumps(name).encode()
            for start in range(0, len(table), _ROWS_HASHED_AT_ONCE):
                values = table[name][start : start + _ROWS_HASHED_AT_ONCE].to_pylist()
                yield "".join(json.dumps(value, default=repr) + "\n" for value in values).encode()

    def join_parts(self, rows: pa.Table) -> pa.Table:
        """Return one row for each sample, if `SampleLister.weight` had some scored in parts. The rows are in order."""
        return rows

    def published(self, rows: pa.Table) -> pa.Table:
        """Return the rows as `predictions.parquet` has them."""
        return rows

    def carry_over(self, samples: Iterable[Sample], rows: pa.Table) -> pa.Table | None:
        """Return rows of scoring version 1 in today's form, if today's method is known to give the same."""
        return None


class ReducingTask(Task[M]):
    """A task whose predictions follow from all units together, as a query's ranking does from all documents."""

    @abstractmethod
    def reduce(self) -> pa.Table:
        """Return the predictions with `OWN_COLUMNS`, from the artifacts that the units saved. It runs on rank 0."""


def columns_of(rows: Sequence[Mapping[str, Any]], schema: pa.Schema) -> dict[str, Any]:
    """Return the rows as columns of these types. Keys that the schema lacks are left out."""
    table = pa.Table.from_pylist(list(rows), schema)
    return dict(zip(table.column_names, table.columns, strict=True))


def as_64_bits(table: pa.Table, *names: str) -> Iterator[bytes]:
    """Yield each column of numbers as little-endian 64-bit values."""
    for name in names:
        values = table[name].to_numpy()
        yield values.astype("<f8" if values.dtype.kind == "f" else "<i8").tobytes()
