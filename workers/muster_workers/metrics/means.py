"""Metrics that are sums over samples: shares, means, and ratios of two sums."""

import math
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from muster.wire.base import Interval
from muster_workers.metrics.base import Metric
from muster_workers.metrics.bounds import TAIL, Array, clopper_pearson, gaffke, student_factor

_SMALLEST_COMPLEMENT = 2.0**-53
"""A probability that is nearer to 1 than this is stored as 1."""

_ROUNDING = 1e-5
"""Two values that differ by a smaller part of their size are one value, computed in two ways."""


def guess_extremes(influence: Array, samples: float) -> Interval:
    """Guess the extremes of values that have no known range. They lie past those seen, most of all in the longer tail.

    The margin shrinks as the samples grow in number. `benchmarks/interval_coverage.py` shows that it is enough.
    """
    low, high = float(influence.min()), float(influence.max())
    margin, widening = (20 / samples) ** 0.25, student_factor(samples)
    below, above = low + min(low + high, 0), high + max(low + high, 0)
    return widening * (low + margin * below), widening * (high + margin * above)


def symmetric_extremes(extremes: Interval, centre: float = 0) -> Interval:
    """Widen extremes that are measured from `centre` until they lie equally far on both sides of zero."""
    reach = max(abs(centre + each) for each in extremes)
    return -reach - centre, reach - centre


class Mean(Metric):
    """The mean of the values that are `known`. The others must be zero."""

    def __init__(self, values: Array, counts: Array, known: Array | None = None) -> None:
        self.values, self.counts = values, counts
        self._known = np.ones(len(values), bool) if known is None else known
        self._seen, self._seen_counts = (values, counts) if known is None else (values[known], counts[known])
        self.samples = float(self._seen_counts.sum())
        self._total = float((self._seen * self._seen_counts).sum())
        self.value = self._total / self.samples if self.samples else math.nan
        self.is_share = bool(((values == 0) | (values == 1)).all())
        self.method = "Clopper-Pearson" if self.is_share else "Gaffke"
        self.limits = self._limits()

    def influence(self) -> Array:
        return np.asarray((self.values - self.value) * self._known * self._weight)

    def extremes(self, influence: Array) -> Interval:
        low, high = self._range
        return (low - self.value) * self._weight, (high - self.value) * self._weight

    def interval(self) -> Interval:
        if self.is_share:
            return clopper_pearson(self._total, self.samples)
        low, high = self._range
        below, above = gaffke(self._seen, self._seen_counts, (low - self.value, high - self.value))(TAIL)
        return self.value + below, self.value + above

    def paired_method(self, before: Self) -> str:
        return "paired Gaffke"

    def exact_p_value(self, before: Self) -> float | None:
        """Two shares have McNemar's exact test."""
        if not (self.is_share and before.is_share and np.array_equal(self._known, before._known)):
            return None
        gains, losses = (int(self.counts[self.values - before.values == step].sum()) for step in (1, -1))
        return min(2 * float(special.bdtr(min(gains, losses), gains + losses, 0.5)), 1)

    def paired_extremes(self, before: Self, ours: Array, theirs: Array) -> Interval:
        known = self._known & before._known
        differing = self.counts[known & ~np.isclose(self.values, before.values, _ROUNDING, 0)].sum()
        # Where most samples differ, their differences show the scale, and it may be far below that of the values.
        if 2 * differing > self.counts[known].sum() and not self.limits == before.limits == (0, 1):
            guess = guess_extremes(ours - theirs, min(self.samples, before.samples))
            return symmetric_extremes(guess, self.value - before.value)
        return super().paired_extremes(before, ours, theirs)

    def _limits(self) -> Interval:
        """Infer the metric's range.

        Values from 0 to 1 are taken for scores, unless they are all small, as errors may be.
        """
        if self.values.min() < 0:
            return (-math.inf, 0 if self.values.max() <= 0 else math.inf)
        return (0, 1) if self.is_share or 0.5 < self.values.max() <= 1 else (0, math.inf)

    @cached_property
    def _range(self) -> Interval:
        """The lowest and the highest value that one more sample could have."""
        if self.limits == (0, 1):
            return self.limits
        below, above = guess_extremes(self._seen - self.value, self.samples)
        ties = (self._seen_counts[self._seen == end].sum() for end in (self._seen.min(), self._seen.max()))
        if 2 * max(ties) > self.samples:
            # Most samples have one value, so their spread says little about the exceptions.
            below, above = min(below, -abs(self.value)), max(above, abs(self.value))
        return max(self.value + below, self.limits[0]), min(self.value + above, self.limits[1])

    @property
    def _weight(self) -> float:
        """The weight of each known value, which is more than 1 where other values are unknown."""
        return float(self.counts.sum()) / self.samples


class Share(Mean):
    """The share of the samples for which something holds."""

    def __init__(self, holds: Array, counts: Array) -> None:
        super().__init__(holds.astype(float), counts)


class LogLoss(Mean):
    """A mean that allows for one confident mistake, since a good model makes none in a small sample."""

    def __init__(self, losses: Array, counts: Array) -> None:
        super().__init__(losses, counts)
        self.is_share, self.method = False, "Gaffke"

    def paired_extremes(self, before: Self, ours: Array, theirs: Array) -> Interval:
        gain, reach = self.value - before.value, max(self._mistake, before._mistake)
        low, high = symmetric_extremes((float((ours - theirs).min()), float((ours - theirs).max())), gain)
        return min(low, -reach - gain), max(high, reach - gain)

    def _limits(self) -> Interval:
        return 0, math.inf

    @cached_property
    def _range(self) -> Interval:
        return 0, max(float(self.values.max()), self._mistake)

    @cached_property
    def _mistake(self) -> float:
        """The loss of a wrong answer that is given with the model's average confidence."""
        complement = np.maximum(-np.expm1(-self.values), _SMALLEST_COMPLEMENT)
        return float((np.maximum(-np.log(complement), self.values) * self.counts).sum() / self.samples)


class Ratio(Metric):
    """A total cost over a total length, such as bits for each byte. The samples are documents."""

    method = "jackknife Gaffke"
    limits = (0, math.inf)

    def __init__(self, costs: Array, lengths: Array, counts: Array) -> None:
        self._costs, self._lengths, self.counts = costs, lengths, counts
        self._length = (lengths * counts).sum()
        self._rate = self.value = float((costs * counts).sum() / self._length)

    def influence(self) -> Array:
        changes = (self._costs - self._rate * self._lengths) / (self._length - self._lengths)
        return np.asarray(changes * (self.counts.sum() - 1))

    def extremes(self, influence: Array) -> Interval:
        """Return symmetric extremes.

        The jackknife magnifies a long document, but another could move the value either way.
        """
        reach = float(np.abs(influence).max())
        return guess_extremes(np.array([-reach, reach]), self.counts.sum())

    def paired_extremes(self, before: Self, ours: Array, theirs: Array) -> Interval:
        if 2 * self.counts[self._costs != before._costs].sum() > self.counts.sum():
            return self.extremes(ours - theirs)
        return super().paired_extremes(before, ours, theirs)


class Perplexity(Ratio):
    """The exponential of a ratio of nats."""

    limits = (1, math.inf)

    def __init__(self, nats: Array, lengths: Array, counts: Array) -> None:
        super().__init__(nats, lengths, counts)
        self.value = float(np.exp(self._rate))

    def influence(self) -> Array:
        return super().influence() * self.value

    def interval(self) -> Interval:
        low, high = Ratio(self._costs, self._lengths, self.counts).interval()
        return float(np.exp(low)), float(np.exp(high))
