"""COCO's mean average precision from each image's matches. Its interval needs it with any images left out."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from muster_workers.interfaces.task_metrics import TaskMetrics
from muster_workers.metrics.base import Metric
from muster_workers.metrics.bounds import Array
from muster_workers.metrics.grouped import Grouped, Jackknife

THRESHOLDS = 10
"""Of the intersection over union, from 0.5 to 0.95."""
MATCHES, TRUTHS, ORDER = "match_statistics", "truth_statistics", "order_statistics"

_AT_75 = 5
_RECALLS = np.linspace(0, 1, 101)


class DetectionMetrics(TaskMetrics):
    def columns(self, schema: pa.Schema) -> list[str]:
        return [MATCHES, TRUTHS, ORDER]

    def metrics(self, table: pa.Table, counts: Array) -> dict[str, Metric]:
        jackknife = Jackknife(Precisions(table).means, counts)
        return {name: Grouped(jackknife, position, (0, 1)) for position, name in enumerate(self.spec.metrics)}


class Precisions:
    """Holds one precision-recall curve for each threshold and category, all in a row. A curve's points are its hits."""

    def __init__(self, table: pa.Table) -> None:
        matches, truths = (table[name].combine_chunks() for name in (MATCHES, TRUTHS))
        self._categories, self._truths = np.unique(truths.flatten().to_numpy(), return_inverse=True)
        self._images_of_truths, images = (pc.list_parent_indices(each).to_numpy() for each in (truths, matches))
        category, score, hits, ignored = (each.to_numpy() for each in matches.flatten().flatten())
        order = np.lexsort((table[ORDER].to_numpy()[images], -score, category))  # Equal scores go by the image's id.
        order = order[np.isin(category[order], self._categories)]
        threshold, place = np.nonzero(ignored[order] & 1 << np.arange(THRESHOLDS)[:, None] == 0)
        counted = order[place]
        curves = threshold * len(self._categories) + np.searchsorted(self._categories, category[counted])
        self._images, self._hits = images[counted], np.flatnonzero(hits[counted] >> threshold & 1)
        self._curves = curves[self._hits]
        self._first_counted, self._first_hit = (np.searchsorted(each, self._curves) for each in (curves, self._curves))

    def by_category(self, weights: Array) -> dict[int, Array]:
        """Return the average precision at each threshold, for the categories that have an object.

        That is the mean, over 101 recalls, of the best precision at that recall or a higher one.
        """
        totals = np.bincount(self._truths, weights[self._images_of_truths], len(self._categories))
        counted = _sums(own := weights[self._images])
        counted, hits = counted[self._hits + 1] - counted[self._first_counted], _sums(own[self._hits])
        hits = hits[1:] - hits[self._first_hit]
        # Each curve is lowered below those before it, so that its best does not reach into them.
        lowered = hits / np.maximum(counted, 1) - 2 * self._curves
        best = np.maximum.accumulate(lowered[::-1])[::-1] + 2 * self._curves
        reached = np.searchsorted(_RECALLS, hits / np.tile(totals, THRESHOLDS)[self._curves].clip(1), "right")
        before = np.where(self._first_hit == np.arange(len(hits)), 0, np.roll(reached, 1))
        sums = np.bincount(self._curves, best * (reached - before), THRESHOLDS * len(totals))
        means = sums.reshape(THRESHOLDS, -1).T / len(_RECALLS)
        return dict(zip(self._categories[totals > 0].tolist(), means[totals > 0], strict=True))

    def means(self, weights: Array) -> Sequence[float]:
        if not (found := self.by_category(weights)):
            return [math.nan] * 3
        by_threshold = np.mean(list(found.values()), axis=0).clip(0, 1)
        return [by_threshold.mean(), by_threshold[0], by_threshold[_AT_75]]


def _sums(values: Array) -> Array:
    """Return the sum of the values before each, and then that of all."""
    return np.concatenate([[0], values.cumsum()])
