"""A classifier's metrics that are not means over its samples."""

import math
from typing import Self

import numpy as np

from muster.wire.base import Interval
from muster_workers.metrics.base import Metric
from muster_workers.metrics.bounds import Array, Bounds

_SHOWS_EVERY_CLASS = 40_000
"""With this many samples, a class with a share of 0.0001 is missed less than 2% of the time."""


class MacroF1(Metric):
    """The mean F1 of the classes that occur as a label or a prediction. The model has at least `classes`."""

    method = "jackknife Gaffke with bias bounds"
    limits = (0, 1)

    def __init__(self, label: Array, prediction: Array, counts: Array, classes: int) -> None:
        self._label, self._prediction, self.counts = label, prediction, counts
        classes = max(2, classes, int(label.max()) + 1, int(prediction.max()) + 1)
        self._hits = np.bincount(label, counts * (label == prediction), classes)
        self._occurrences = np.bincount(label, counts, classes) + np.bincount(prediction, counts, classes)
        self._classes = np.flatnonzero(self._occurrences)
        self._f1 = self._f1_after(0, 0)
        self.value = float(self._f1[self._classes].mean())

    def influence(self) -> Array:
        label, prediction = self._label, self._prediction
        is_hit = label == prediction
        # Leaving a sample out changes the F1 of its one or two classes, or takes a class away.
        after_hit, after_miss = self._f1_after(-1, -2) - self._f1, self._f1_after(0, -1) - self._f1
        change = np.where(is_hit, after_hit[label], after_miss[label] + after_miss[prediction])
        is_alone = self._occurrences == 1
        gone = np.where(is_hit, self._occurrences[label] == 2, is_alone[label].astype(int) + is_alone[prediction])
        without = (self._f1.sum() + change) / (len(self._classes) - gone)
        return np.asarray((self.value - without) * (self.counts.sum() - 1))

    def extremes(self, influence: Array) -> Interval:
        """Return the influences of one more sample: the most harmful mistake between two classes, and the best hit."""
        scale = (self.counts.sum() + 1) / len(self._classes)
        after_miss, after_hit = ((self._f1_after(*more) - self._f1)[self._classes] for more in ((0, 1), (1, 2)))
        return float(np.sort(after_miss)[:2].sum() * scale), float(after_hit.max() * scale)

    def interval(self) -> Interval:
        low, high = super().interval()
        unseen = self._unseen_share()
        return (1 - unseen) * low, (1 - unseen) * (high + self._bias(self._classes)) + unseen

    def paired_bounds(self, before: Self) -> Bounds:
        unbiased = super().paired_bounds(before)
        # The bias of a class cancels where the two sides agree on all its samples.
        differs = self._prediction != before._prediction
        touched = np.unique([side[differs] for side in (self._label, self._prediction, before._prediction)])
        below, above = before._bias(touched), self._bias(touched)
        # A class that only one side predicted is one that the other might predict too.
        ours, theirs = self._classes, before._classes
        one_sided = len(np.setxor1d(ours, theirs)) / len(np.union1d(ours, theirs))
        unseen = max(self._unseen_share(), before._unseen_share(), one_sided)

        def bounds(tail: float) -> Interval:
            low, high = unbiased(tail)
            return (1 - unseen) * (low - below) - unseen, (1 - unseen) * (high + above) + unseen

        return bounds

    def _f1_after(self, hits: float, occurrences: int) -> Array:
        """Return each class's F1 if it had so many more hits and occurrences."""
        return np.asarray(2 * (self._hits + hits) / np.maximum(self._occurrences + occurrences, 1))

    def _bias(self, classes: Array) -> float:
        """Return a bound of how far these classes pull the value below the true one.

        F1 is concave, so a few samples give too low a figure on average. Half a hit more makes it too high.
        """
        gains = self._f1_after(0.5, 1) - self._f1
        return float(gains[np.intersect1d(classes, self._classes)].sum() / len(self._classes))

    def _unseen_share(self) -> float:
        """Return the share of the model's classes that did not occur but might, and so could have any F1."""
        has_rare = (self._occurrences[self._classes] <= 2).any()
        return 1 - len(self._classes) / len(self._f1) if has_rare or self.counts.sum() < _SHOWS_EVERY_CLASS else 0


class RocAuc(Metric):
    """The chance that a positive sample scores above a negative one, where a tie counts as half."""

    method = "DeLong-Gaffke"
    limits = (0, 1)

    def __init__(self, label: Array, score: Array, counts: Array) -> None:
        self._is_positive, self.counts = label == 1, counts
        rank = np.unique(score, return_inverse=True)[1]
        positives, negatives = (np.bincount(rank, counts * side) for side in (self._is_positive, ~self._is_positive))
        self._positives, self._negatives = positives.sum(), negatives.sum()
        below, above = negatives.cumsum() - negatives / 2, self._positives - positives.cumsum() + positives / 2
        self._wins = np.where(self._is_positive, below[rank], above[rank])
        pairs = self._positives * self._negatives
        self.value = float((positives * below).sum() / pairs) if pairs else math.nan

    def influence(self) -> Array:
        """Return DeLong's placement values, each weighted by its class."""
        own = np.where(self._is_positive, self._positives, self._negatives)
        samples = self.counts.sum()
        return np.asarray((self._wins / (samples - own) - self.value) * samples / own)

    def extremes(self, influence: Array) -> Interval:
        """Return the influences of one more sample of the smaller class that loses every pair, or wins every pair."""
        scale = float((self.counts.sum() + 1) / (min(self._positives, self._negatives) + 1))
        return -self.value * scale, (1 - self.value) * scale
