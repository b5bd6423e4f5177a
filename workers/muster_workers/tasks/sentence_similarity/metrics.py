"""The correlations between the model's similarities and the data's scores."""

import math

import numpy as np
import pyarrow as pa

from muster_workers.interfaces.task_metrics import TaskMetrics
from muster_workers.metrics.base import Metric
from muster_workers.metrics.bounds import Array
from muster_workers.metrics.grouped import Grouped, Jackknife


class CorrelationMetrics(TaskMetrics):
    def columns(self, schema: pa.Schema) -> list[str]:
        return ["label", "prediction"]

    def metrics(self, table: pa.Table, counts: Array) -> dict[str, Metric]:
        sides = [table[name].to_numpy() for name in self.columns(table.schema)]
        levels = [np.unique(side, return_inverse=True)[1] for side in sides]

        def correlations(weights: Array) -> list[float]:
            ranks = [mid_ranks(each, weights) for each in levels]
            return [_pearson(ranks, weights), _pearson(sides, weights)]

        jackknife = Jackknife(correlations, counts)
        return {name: Grouped(jackknife, position, (-1, 1)) for position, name in enumerate(self.spec.metrics)}


def mid_ranks(levels: Array, weights: Array) -> Array:
    """Return each sample's rank, from its position among the distinct values. Equal values share theirs."""
    sizes = np.bincount(levels, weights)
    return np.asarray((sizes.cumsum() - sizes / 2)[levels])


def _pearson(sides: list[Array], weights: Array) -> float:
    if any(len(present := side[weights > 0]) < 2 or present.min() == present.max() for side in sides):
        return math.nan
    ours, theirs = (side - np.average(side, weights=weights) for side in sides)
    spread = math.sqrt((weights * ours * ours).sum() * (weights * theirs * theirs).sum())
    return float(np.clip((weights * ours * theirs).sum() / spread, -1, 1))
