"""The base class of the built-in metrics, which have a value and each sample's influence on it."""

import math
from abc import ABC, abstractmethod
from typing import Self

from muster.wire.base import Interval
from muster_workers.metrics.bounds import TAIL, Array, Bounds, gaffke


class Metric(ABC):
    """A metric, treated as the mean of its samples' influences. They give its interval and that of a difference."""

    method: str
    """The name of the method behind its interval."""
    limits: Interval = (-math.inf, math.inf)
    """The range of the metric."""
    value: float
    """The metric's value, or NaN where the data leaves it undefined."""
    counts: Array
    """How many samples each row stands for."""

    @abstractmethod
    def influence(self) -> Array:
        """Return how far a sample of each row moves the value, times the number of samples."""

    @abstractmethod
    def extremes(self, influence: Array) -> Interval:
        """Return the lowest and the highest influence that one more sample could have."""

    def interval(self) -> Interval:
        influence = self.influence()
        below, above = gaffke(influence, self.counts, self.extremes(influence))(TAIL)
        return self.value + below, self.value + above

    def paired_method(self, before: Self) -> str:
        return f"paired {self.method}"

    def paired_bounds(self, before: Self) -> Bounds:
        """Return the intervals of this metric less `before`, which was measured on the same samples."""
        ours, theirs, gain = self.influence(), before.influence(), self.value - before.value
        reach = gaffke(ours - theirs, self.counts, self.paired_extremes(before, ours, theirs))

        def bounds(tail: float) -> Interval:
            below, above = reach(tail)
            return gain + below, gain + above

        return bounds

    def exact_p_value(self, before: Self) -> float | None:
        """Return the two-sided p-value of the difference, if it has an exact test."""
        return None

    def paired_extremes(self, before: Self, ours: Array, theirs: Array) -> Interval:
        """Return the extremes of a difference. One more sample could be the best for one side and the other's worst."""
        (our_low, our_high), (their_low, their_high) = self.extremes(ours), before.extremes(theirs)
        return our_low - their_high, our_high - their_low
