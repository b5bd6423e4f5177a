"""The 95% confidence bounds from which every interval is made. Each end is wrong at most 2.5% of the time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from muster.wire.base import Interval

Array = NDArray[Any]
Bounds = Callable[[float], Interval]
"""Gives the interval of which each end is wrong with at most the given chance."""

TAIL = 0.025
Z = float(special.ndtri(1 - TAIL))

_SMALLEST_P = 1e-12
_BISECTIONS = 20


def clopper_pearson(hits: float, samples: float) -> Interval:
    """Return the exact interval of a binomial share."""
    low = special.betaincinv(hits, samples - hits + 1, TAIL) if hits else 0
    high = special.betaincinv(hits + 1, samples - hits, 1 - TAIL) if hits < samples else 1
    return float(low), float(high)


def gaffke(values: Array, counts: Array, extremes: Interval) -> Bounds:
    """Return how far below and above the mean of `values` its interval reaches, by Gaffke's bounds.

    Each bound is a quantile of the Bayesian bootstrap of the mean, after one more sample was put at that side's
    extreme. That sample stands for what the data may have missed, and for zeros and ones the bounds are Clopper and
    Pearson's. The quantile comes from the bootstrap's first three moments, by Pearson's type III curve, so nothing
    is drawn. `extremes` are measured from the mean.
    """
    samples = float(counts.sum())
    deviations = values - (values * counts).sum() / samples
    if not (scale := max(float(np.abs(deviations).max()), *map(abs, extremes))):
        return lambda _: (0.0, 0.0)
    deviations /= scale  # Scaling keeps the cubes from overflowing or vanishing.
    squares = deviations * deviations * counts
    second, third = float(squares.sum()), float((squares * deviations).sum())

    def upper(extreme: float, third: float, tail: float) -> float:
        size = samples + 1
        mean = extreme / size
        variance = ((second + extreme**2) / size - mean**2) / (size + 1)
        moment = (third + extreme**3 - 3 * mean * (second + extreme**2)) / size + 2 * mean**3
        if variance < 1e-100:
            return 0.0
        skewness = 2 * moment / ((size + 1) * (size + 2)) / variance**1.5
        return scale * (mean + math.sqrt(variance) * _pearson_quantile(skewness, tail))

    return lambda tail: (-upper(-extremes[0] / scale, -third, tail), upper(extremes[1] / scale, third, tail))


def p_value_of(value: float, bounds: Bounds) -> float:
    """Return the two-sided level at which the value's interval just reaches 0, by bisection of its logarithm."""
    holds, excludes = math.log(_SMALLEST_P / 2), math.log(0.5)
    for _ in range(_BISECTIONS):
        low, high = bounds(math.exp(middle := (holds + excludes) / 2))
        holds, excludes = (holds, middle) if min(value, low) > 0 or max(value, high) < 0 else (middle, excludes)
    return 2 * math.exp(excludes)


def student_factor(samples: float) -> float:
    """Return how many times as wide Student's interval is as the normal one."""
    return float(special.stdtrit(samples - 1, 1 - TAIL)) / Z


def _pearson_quantile(skewness: float, tail: float) -> float:
    """Return the upper quantile of a gamma distribution with mean 0, variance 1 and this skewness."""
    if abs(skewness) < 1e-4:
        return float(special.ndtri(1 - tail))
    shape = 4 / skewness**2
    return float(special.gammaincinv(shape, 1 - tail if skewness > 0 else tail) - shape) * skewness / 2
