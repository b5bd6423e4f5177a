"""Computes the tasks' and groups' means again from the predictions, for their intervals and for `compare`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from muster.wire.base import Interval
from muster.wire.kinds.evaluate import EvaluateResult
from muster.wire.tasks.lm_eval import LmEvalMean
from muster_workers.interfaces.task_metrics import Answer, Evaluation, Paired, TaskMetrics
from muster_workers.metrics.base import Metric
from muster_workers.metrics.bounds import Array
from muster_workers.metrics.means import Mean

_MOST_NAMED = 5


class MeanOfMeans(Metric):
    """The mean of several tasks' means, whatever their sizes."""

    method = "Gaffke"

    def __init__(self, means: Sequence[Mean]) -> None:
        self._means = means
        self.counts = np.concatenate([each.counts for each in means])
        self.value = float(np.mean([each.value for each in means]))
        self.limits = min(each.limits[0] for each in means), max(each.limits[1] for each in means)

    def influence(self) -> Array:
        return np.concatenate([each.influence() * self._weight(each) for each in self._means])

    def extremes(self, influence: Array) -> Interval:
        ends = np.array([np.multiply(each.extremes(each.influence()), self._weight(each)) for each in self._means])
        return float(ends.min()), float(ends.max())

    def _weight(self, mean: Mean) -> float:
        return len(self.counts) / len(self._means) / len(mean.counts)


class Means:
    """The means over a table of predictions."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table
        tasks = table["task"].combine_chunks().dictionary_encode()
        codes = tasks.indices.to_numpy()
        rows = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
        self._rows = dict(zip(tasks.dictionary.to_pylist(), rows, strict=True))

    def of(self, mean: LmEvalMean, other: "Means | None" = None) -> Metric | None:
        """Return the mean over the samples that have a value, also in the other table of the same samples."""
        parts = []
        for rows in (self._rows[task] for task in mean.tasks if task in self._rows):
            values = self._table[mean.column].take(rows)
            known = pc.and_(values.is_valid(), (other or self)._table[mean.column].take(rows).is_valid())
            if len(values := values.filter(known)):
                parts.append(values.to_numpy())
        if mean.weight_by_size and parts:
            parts = [np.concatenate(parts)]
        means = [Mean(values, np.ones(len(values))) for values in parts]
        return MeanOfMeans(means) if len(means) > 1 else next(iter(means), None)


class LmEvalMetrics(TaskMetrics):
    advice_on_different_data = "Two jobs can be compared if they ran the same tasks on the same documents"

    def columns(self, schema: pa.Schema) -> list[str]:
        return ["task", *(each.name for each in schema if pa.types.is_floating(each.type))]

    def metrics(self, table: pa.Table, counts: Array) -> dict[str, Metric]:
        """Only a job's result says which columns and tasks make a metric."""
        return {}

    def paired(self, a: Evaluation, b: Evaluation) -> Paired:
        ours, theirs = (each.result.lm_eval.means if each.result.lm_eval else {} for each in (a, b))
        in_a, in_b, found = Means(a.shared), Means(b.shared), Paired({}, {}, [])
        for name in (name for name in a.result.metrics if name in ours and ours[name] == theirs.get(name)):
            if (first := in_a.of(ours[name], in_b)) and (second := in_b.of(ours[name], in_a)):
                found.a[name], found.b[name] = first, second
        if left := [f"`{name}`" for name in a.result.metrics | b.result.metrics if name not in found.a]:
            more = f" and {len(left) - _MOST_NAMED:,} more" if len(left) > _MOST_NAMED else ""
            found.warnings.append(
                f"Only means over the same samples are paired, which leaves out {', '.join(left[:_MOST_NAMED])}{more}"
            )
        return found

    def method(self, result: EvaluateResult, task_args: Mapping[str, object]) -> dict[str, object]:
        tasks = result.lm_eval.tasks if result.lm_eval else {}
        versions = {f"lm_eval.tasks.{name}.version": task.version for name, task in tasks.items()}
        return {"versions.lm_eval": result.provenance.versions.get("lm_eval"), **versions}

    def answer_columns(self, schema: pa.Schema) -> list[str]:
        return ["label", "prediction"]

    def answer(self, row: dict[str, Any], verdict: str) -> Answer:
        label, prediction = row["label"], row["prediction"]
        return Answer(label and label[-200:], str(row[verdict]) if prediction is None else prediction[:200])
