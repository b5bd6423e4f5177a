"""Metrics such as BLEU, which are a function of statistics that are summed over the whole corpus."""

from collections.abc import Callable
from typing import Self

import numpy as np

from muster.wire.base import Interval
from muster_workers.metrics.base import Metric
from muster_workers.metrics.bounds import Array
from muster_workers.metrics.means import guess_extremes, symmetric_extremes


class CorpusScore(Metric):
    """Runs from 0 to 100."""

    method = "jackknife Gaffke"
    limits: Interval = (0, 100)

    def __init__(self, statistics: Array, counts: Array, score_of: Callable[[list[float]], float]) -> None:
        """`statistics` has a row for each sample."""
        self._statistics, self.counts, self._score_of = statistics, counts, score_of
        self._total = (statistics * counts[:, None]).sum(axis=0)
        self.value = score_of(self._total.tolist())

    def influence(self) -> Array:
        without = np.array([self._score_of((self._total - own).tolist()) for own in self._statistics])
        return np.asarray((np.average(without, weights=self.counts) - without) * (self.counts.sum() - 1))

    def extremes(self, influence: Array) -> Interval:
        """Allow for one more sample that is all right or all wrong, which no small corpus rules out."""
        return min(float(influence.min()), -self.value), max(float(influence.max()), 100 - self.value)

    def paired_extremes(self, before: Self, ours: Array, theirs: Array) -> Interval:
        differing = self.counts[(self._statistics != before._statistics).any(axis=1)].sum()
        if 2 * differing <= self.counts.sum():
            return super().paired_extremes(before, ours, theirs)
        # Where most samples differ, their differences show the scale.
        return symmetric_extremes(guess_extremes(ours - theirs, self.counts.sum()), self.value - before.value)


class CountRatio(CorpusScore):
    """One count over another, each summed over all samples, as precision and the word error rate are."""

    def __init__(self, above: Array, below: Array, counts: Array, highest: float = 1) -> None:
        super().__init__(
            np.stack([above, below], axis=1).astype(float), counts, lambda sums: np.divide(sums[0], sums[1]).item()
        )
        self.limits = (0, highest)

    def influence(self) -> Array:
        above, below = self._statistics.T
        return np.asarray((above - self.value * below) / (self._total[1] - below) * (self.counts.sum() - 1))

    def extremes(self, influence: Array) -> Interval:
        """Allow for one more sample of the usual size that is all right or all wrong. Many may count for nothing."""
        below = self._statistics[:, 1]
        weight = float((below * below * self.counts).sum() / self._total[1] ** 2 * self.counts.sum())
        low, high = -self.value * weight, (1 - self.value) * weight
        return min(float(influence.min()), low), max(float(influence.max()), high)
