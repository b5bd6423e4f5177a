"""The interval of an arbitrary function of the samples, by a grouped jackknife and a percentile bootstrap."""

import math
from collections.abc import Callable

import numpy as np

from muster.wire.base import Interval
from muster_workers.metrics.bounds import TAIL, Array, gaffke, student_factor
from muster_workers.metrics.means import guess_extremes

OfDraws = Callable[[Array], Array]
"""A function from sample numbers of shape (draws, samples) to each draw's value, or NaN where that is undefined."""

_FEWEST_GROUPS, _GROUPS = 10, 50
_LARGEST_BOOTSTRAP = 20_000
_CELLS_AT_ONCE = 2**17


def resampling_method(samples: int) -> str:
    return "grouped jackknife Gaffke" + " and percentile bootstrap" * (samples <= _LARGEST_BOOTSTRAP)


def resampled_interval(function: OfDraws, value: float, samples: int, seed: int, resamples: int) -> Interval | None:
    """Return the wider of two intervals on each side, or None if the draws give no spread to go by.

    The jackknife shows what a single rare sample is worth, which the bootstrap misses. The bootstrap suits a quantile,
    which the jackknife misjudges until its groups are large.
    """
    rng = np.random.default_rng(seed)
    groups = min(samples, _GROUPS, max(resamples, _FEWEST_GROUPS))
    group_of = (rng.permutation(samples) % groups).astype(np.uint8)
    seen = np.concatenate([function(np.flatnonzero(group_of != group)[None]) for group in range(groups)])
    if not np.isfinite(seen).all():  # The value depends on a single group.
        return None
    influence = (seen.mean() - seen) * (groups - 1)
    below, above = gaffke(influence, np.ones(groups), guess_extremes(influence, samples))(TAIL)
    if samples <= _LARGEST_BOOTSTRAP:
        draws = _bootstrap(function, samples, resamples, rng)
        if len(draws) < resamples / 2:
            return None
        # Centre the interval on the value, not on the draws' median: a draw has repeats and gaps, which shift some
        # metrics.
        low, middle, high = np.quantile(draws, [TAIL, 0.5, 1 - TAIL], method="weibull")
        widening = student_factor(samples)
        below, above = min(below, (low - middle) * widening), max(above, (high - middle) * widening)
        seen = np.concatenate([seen, draws])
    if math.isclose(min(value, seen.min()), max(value, seen.max()), rel_tol=1e-12):
        return None
    low, high = float(value + below), float(value + above)
    if any(low < limit < high for limit in (-1, 0, 1)):
        # Single groups vary far more than the value does. So if even they stay within -1, 0 or 1, take that for a limit
        # of the function.
        alone = [function(np.flatnonzero(group_of == group)[None]) for group in range(groups)]
        seen = np.concatenate([[value], seen, *alone])
        seen = seen[np.isfinite(seen)].round(12)
        low = max(low, *(limit for limit in (-math.inf, -1, 0) if seen.min() >= limit))
        high = min(high, *(limit for limit in (0, 1, math.inf) if seen.max() <= limit))
    return low, high


def _bootstrap(function: OfDraws, samples: int, resamples: int, rng: np.random.Generator) -> Array:
    step = max(_CELLS_AT_ONCE // samples, 1)
    shapes = ((min(step, resamples - done), samples) for done in range(0, resamples, step))
    draws = np.concatenate([function(rng.integers(samples, size=shape)) for shape in shapes])
    return np.asarray(draws[np.isfinite(draws)])
