"""Metrics such as a correlation or mean average precision, whose influences come from a grouped jackknife."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Self

import numpy as np

from muster.wire.base import Interval
from muster_workers.metrics.base import Metric
from muster_workers.metrics.bounds import Array
from muster_workers.metrics.means import guess_extremes, symmetric_extremes

_GROUPS = 50


class Jackknife:
    """Computes several metrics at once, on all samples and without each group of them."""

    def __init__(self, values_of: Callable[[Array], Sequence[float]], counts: Array) -> None:
        """`values_of` takes how often each sample counts."""
        self._values_of, self._counts = values_of, counts
        self.samples, self.groups = float(counts.sum()), min(len(counts), _GROUPS)
        self.values = values_of(counts)

    @cached_property
    def without_each(self) -> Array:
        # Two jobs get the same groups, so that their difference is paired.
        group_of = np.random.default_rng(0).permutation(len(self._counts)) % self.groups
        return np.array([self._values_of(self._counts * (group_of != group)) for group in range(self.groups)])


class Grouped(Metric):
    """One of a `Jackknife`'s metrics. Its rows are the groups."""

    method = "grouped jackknife Gaffke"

    def __init__(self, jackknife: Jackknife, position: int, limits: Interval) -> None:
        self._jackknife, self._position, self.limits = jackknife, position, limits
        self.value, self.counts = float(jackknife.values[position]), np.ones(jackknife.groups)

    def influence(self) -> Array:
        without = self._jackknife.without_each[:, self._position]
        return np.asarray((without.mean() - without) * (len(without) - 1))

    def extremes(self, influence: Array) -> Interval:
        """Allow also for one more sample at either limit, which no small set rules out."""
        share = self._jackknife.groups / self._jackknife.samples
        low, high = guess_extremes(influence, self._jackknife.samples)
        return min(low, (self.limits[0] - self.value) * share), max(high, (self.limits[1] - self.value) * share)

    def interval(self) -> Interval:
        """Reach further by the jackknife's estimate of the bias. Average precision is too high on a few objects."""
        without = self._jackknife.without_each[:, self._position]
        bias, (low, high) = float((without.mean() - self.value) * (len(without) - 1)), super().interval()
        return low - max(bias, 0), high - min(bias, 0)

    def paired_extremes(self, before: Self, ours: Array, theirs: Array) -> Interval:
        if not (ours - theirs).any():
            return super().paired_extremes(before, ours, theirs)
        return symmetric_extremes(guess_extremes(ours - theirs, self._jackknife.samples))
