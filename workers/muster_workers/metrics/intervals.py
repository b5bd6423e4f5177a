"""A metric's value, or the difference of two, with its 95% interval. docs/intervals.md explains the methods."""

import math
from typing import NamedTuple

import numpy as np

from muster.wire.base import Interval
from muster_workers.metrics.base import Metric
from muster_workers.metrics.bounds import TAIL, p_value_of
from muster_workers.metrics.means import Mean
from muster_workers.metrics.resampling import OfDraws, resampled_interval, resampling_method

RESAMPLES = 1000


class Estimate(NamedTuple):
    value: float | None
    interval: Interval | None
    method: str | None = None
    """The name of the method that gave the interval."""
    p_value: float | None = None
    """Of a difference."""


@np.errstate(all="ignore")
def estimate(metric: Metric | OfDraws, samples: int, seed: int, resamples: int) -> Estimate:
    """Return the metric's value with its interval. Only a metric that is a plain function is resampled.

    With no `resamples`, or with a single sample, only a share has an interval.
    """
    value = metric.value if isinstance(metric, Metric) else float(metric(np.arange(samples)[None])[0])
    if not math.isfinite(value):
        return Estimate(None, None)
    if not (isinstance(metric, Mean) and metric.is_share) and (samples < 2 or not resamples):
        return Estimate(value, None)
    if isinstance(metric, Metric):
        return _within(metric.limits, value, metric.interval(), metric.method)
    interval = resampled_interval(metric, value, samples, seed, resamples)
    return _within((-math.inf, math.inf), value, interval, resampling_method(samples))


@np.errstate(all="ignore")
def difference(a: Metric, b: Metric) -> Estimate:
    """Estimate `b` less `a`, which were measured on the same samples."""
    if not math.isfinite(value := b.value - a.value):
        return Estimate(None, None)
    if a.counts.sum() < 2:
        return Estimate(value, None)
    limits = b.limits[0] - a.limits[1], b.limits[1] - a.limits[0]
    bounds, exact = b.paired_bounds(a), b.exact_p_value(a)
    low, high = bounds(TAIL)
    if exact is not None and exact > 2 * TAIL:
        low, high = min(low, 0), max(high, 0)  # Gaffke's bounds agree with that test, but are only approximated here.
    found = _within(limits, value, (low, high), b.paired_method(a))
    return found._replace(p_value=p_value_of(value, bounds) if exact is None and found.interval else exact)


def _within(limits: Interval, value: float, interval: Interval | None, method: str) -> Estimate:
    """Clip the interval to the metric's range, and widen it to include the value.

    Drop it if it is empty or unbounded.
    """
    if interval is None or not all(map(math.isfinite, interval)):
        return Estimate(value, None)
    low, high = min(max(interval[0], limits[0]), value), max(min(interval[1], limits[1]), value)
    return Estimate(value, (float(low), float(high)), method) if low < high else Estimate(value, None)
