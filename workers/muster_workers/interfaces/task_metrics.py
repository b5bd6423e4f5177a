"""How a task's metrics follow from its predictions. The service compares jobs with these, so none imports torch."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from muster.wire.kinds.evaluate import EvaluateResult
from muster.wire.specs import TaskSpec
from muster_workers.metrics.base import Metric
from muster_workers.metrics.bounds import Array
from muster_workers.metrics.means import Mean, Share

OWN_COLUMNS = ("index", "sample", "sample_hash")
"""The columns that `predictions.parquet` has whatever the task."""


class Evaluation(NamedTuple):
    """One of the two jobs of a comparison."""

    result: EvaluateResult
    whole: pa.Table
    """All its predictions."""
    shared: pa.Table
    """Those of the samples that both jobs scored."""


class Paired(NamedTuple):
    """The metrics that can be compared, of each job on the shared samples."""

    a: dict[str, Metric]
    b: dict[str, Metric]
    warnings: list[str]


class Answer(NamedTuple):
    """What a comparison shows of a sample that only one job gets right."""

    label: str | None
    answer: str


class TaskMetrics:
    """Takes each metric in the spec as the mean of the column of that name. A subclass computes others."""

    advice_on_different_data = ""
    """A sentence for the error when two jobs cannot be compared, since their samples differ."""

    def __init__(self, spec: TaskSpec) -> None:
        self.spec = spec

    def columns(self, schema: pa.Schema) -> list[str]:
        """Return the columns of the predictions that `metrics` reads."""
        return [name for name in self.spec.metrics if name in schema.names]

    def metrics(self, table: pa.Table, counts: Array) -> dict[str, Metric]:
        """Return the metrics by name. `counts` says how many samples each row stands for."""
        return {name: mean_of(table[name], counts) for name in self.columns(table.schema)}

    @np.errstate(all="ignore")
    def of(self, table: pa.Table, counts: Array | None = None) -> dict[str, Metric]:
        """Return `metrics`, where each row is one sample unless there are `counts`."""
        return self.metrics(table, np.broadcast_to(1.0, len(table)) if counts is None else counts)

    def paired(self, a: Evaluation, b: Evaluation) -> Paired:
        return Paired(self.of(a.shared), self.of(b.shared), [])

    def method(self, result: EvaluateResult, task_args: Mapping[str, object]) -> dict[str, object]:
        """Return the task's own settings under which the job was scored. A comparison warns of those that differ."""
        defaults = (
            {name: field.default for name, field in self.spec.args.model_fields.items()} if self.spec.args else {}
        )
        return {f"task_args.{name}": task_args[name] for name in task_args if task_args[name] != defaults.get(name)}

    def correct_columns(self, schema: pa.Schema) -> list[str]:
        """Return the columns that `correct` reads: the one of that name, or else the first true-or-false metric."""
        names = (name for name in ("correct", *self.columns(schema)) if name in schema.names)
        return [name for name in names if pa.types.is_boolean(schema.field(name).type)][:1]

    def correct(self, table: pa.Table) -> pa.ChunkedArray:
        """Return whether each row is right, or null where the task does not say."""
        names = self.correct_columns(table.schema)
        return table[names[0]] if names else pa.chunked_array([pa.nulls(len(table), pa.bool_())])

    def answer_columns(self, schema: pa.Schema) -> list[str]:
        """Return the columns that `answer` reads, besides those of the metrics."""
        return []

    def answer(self, row: dict[str, Any], verdict: str) -> Answer:
        """Describe a row of the predictions. `verdict` is the first of `correct_columns`."""
        return Answer(None, str(row[verdict]))


class TextMetrics(TaskMetrics):
    """Shows a sample by its `label` and its `prediction`, each a text or a list of texts."""

    def answer_columns(self, schema: pa.Schema) -> list[str]:
        return [name for name in ("label", "prediction") if name in schema.names]

    def answer(self, row: dict[str, Any], verdict: str) -> Answer:
        return Answer(_shown(row["label"]) if "label" in row else None, _shown(row["prediction"]))


def _shown(texts: str | list[str | None] | None) -> str:
    return " | ".join(each or "" for each in (texts if isinstance(texts, list) else [texts]))[:200]


def metrics_for(spec: TaskSpec) -> TaskMetrics:
    implementation: type[TaskMetrics] = resolve_name(spec.metrics_implementation)
    return implementation(spec)


def mean_of(column: pa.ChunkedArray, counts: Array) -> Metric:
    """Return the column's mean. Samples without a value are left out."""
    if pa.types.is_boolean(column.type) and not column.null_count:
        return Share(column.to_numpy(), counts)
    values = column.cast(pa.float64(), safe=False).fill_null(0).to_numpy()
    return Mean(values, counts, column.is_valid().to_numpy() if column.null_count else None)
