"""Lays out charts: the positions of their points and ticks, in the units of their SVG."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from muster_workers.base.blocks import Estimates, Lines, Point, Quantity, Trend
from muster_workers.base.numbers import short

CURVE_LEFT, CURVE_RIGHT, CURVE_TOP, CURVE_BOTTOM = 62, 330, 12, 162
_LARGEST = 1e300  # a span of larger values would overflow
_MOST_TICKS = 6
_SMALLEST_SPAN = 1e-300  # a step of a smaller span would underflow


@dataclass(frozen=True)
class Curve:
    stretches: list[list[tuple[float, float]]]
    """A value that is not finite leaves a gap between two of them."""
    x_ticks: dict[float, str]
    y_ticks: dict[float, str]
    last: str


@dataclass(frozen=True)
class Chart:
    """Its positions are percentages, so that it fits any width while its text keeps its size."""

    series: dict[str, list[Point]]
    x_ticks: dict[float, str]
    y_ticks: dict[float, str]


def trend(block: Trend) -> Chart:
    """Lay out the chart. Its x is logarithmic where the values grow by factors, as learning rates do."""
    points = [point for own in block.series.values() for point in own]
    xs = sorted({point.x for point in points})
    ys = [_drawable(y) for point in points for y in (point.y, *(point.interval or ()))]
    y_ticks = _ticks_between(min(ys), max(ys))
    if xs[0] > 0 and xs[-1] >= 16 * xs[0] and xs[len(xs) // 2] < (xs[0] + xs[-1]) / 3:
        x_ticks, x = xs[:: math.ceil(len(xs) / _MOST_TICKS)], _axis(xs[0], xs[-1], 0, 100, math.log)
    else:
        ticks = _ticks_between(xs[0], xs[-1], least_step=all(each % 1 == 0 for each in xs))
        x_ticks, x = ticks, _axis(ticks[0], ticks[-1], 0, 100)
    to_y = _axis(y_ticks[0], y_ticks[-1], 100, 0)

    def placed(point: Point) -> Point:
        y, low, high = (to_y(_drawable(each)) for each in (point.y, *(point.interval or (point.y, point.y))))
        return Point(x(point.x), y, point.interval and (low, high))

    return Chart(
        {name: sorted(map(placed, own), key=lambda point: point.x) for name, own in block.series.items()},
        {x(tick): f"{tick:,.0f}" if 1000 <= tick < 1e6 else f"{tick:.4g}" for tick in x_ticks},
        {to_y(tick): f"{tick:.5g}" for tick in y_ticks},
    )


def scale_of(block: Estimates) -> Callable[[float], float]:
    """Return the function that gives a value's place in a row of the block, as a percentage."""
    ends = (each for row in block.rows for each in (row.value, *(row.interval or ())))
    values = [_drawable(each) for each in (*ends, block.reference) if each is not None] or [0]
    place = _axis(min(values), max(values), 2, 98)
    return lambda value: place(_drawable(value))


def _drawable(value: float) -> float:
    return max(min(value, _LARGEST), -_LARGEST)


def curve(points: Sequence[tuple[int, float]]) -> Curve:
    """Lay out the values by step. The axes fit the values, since a loss may change little beside its size."""
    x_ticks = _ticks_between(points[0][0], points[-1][0], least_step=1)
    values = [value for _, value in points if abs(value) < _LARGEST] or [0]
    y_ticks = _ticks_between(min(values), max(values))
    x, y = (
        _axis(x_ticks[0], x_ticks[-1], CURVE_LEFT, CURVE_RIGHT),
        _axis(y_ticks[0], y_ticks[-1], CURVE_BOTTOM, CURVE_TOP),
    )
    runs = groupby(points, lambda point: abs(point[1]) < _LARGEST)
    return Curve(
        [[(x(step), y(value)) for step, value in run] for is_drawn, run in runs if is_drawn],
        {x(tick): f"{tick:,.0f}" if abs(tick) < 1e6 else f"{tick:.6g}" for tick in x_ticks},
        {y(tick): f"{tick:.7g}" for tick in y_ticks},
        f"{points[-1][1]:.5g} at step {points[-1][0]:,}",
    )


def plot(lines: Lines) -> Chart:
    """Lay out the chart. A linear axis always includes 0, and x is logarithmic only if every x is positive."""
    xs, ys = (sorted({point[axis] for points in lines.series.values() for point in points}) for axis in (0, 1))
    y_ticks = _round_ticks(ys)
    y_position = _axis(y_ticks[0], y_ticks[-1], 100, 0)
    if lines.logarithmic_x and xs[0] > 0:
        x_ticks = xs[:: math.ceil(len(xs) / _MOST_TICKS)]
        x_position = _axis(xs[0], xs[-1], 0, 100, math.log)
    else:
        x_ticks = _round_ticks(xs)
        x_position = _axis(x_ticks[0], x_ticks[-1], 0, 100)
    return Chart(
        {
            name: [Point(x_position(x), y_position(y), None) for x, y in sorted(points)]
            for name, points in lines.series.items()
        },
        {x_position(x): _label(x, lines.x_unit) for x in x_ticks},
        {y_position(y): _label(y, lines.y_unit) for y in y_ticks},
    )


def _axis(
    low: float, high: float, start: int, end: int, scale: Callable[[float], float] = float
) -> Callable[[float], float]:
    """Return the function that maps `low` to `start` and `high` to `end`, or both to the middle if they are equal."""
    span = scale(high) - scale(low)
    return lambda value: round(start + (end - start) * ((scale(value) - scale(low)) / span if span else 0.5), 1)


def _round_ticks(values: Sequence[float]) -> list[float]:
    """Return ticks that cover 0 and all the values, in steps of 1, 2 or 5 times a power of ten."""
    low, high = min(0, *values), max(0, *values)
    if high - low < _SMALLEST_SPAN:
        low, high = 0, 1
    return _ticks_between(low, high)


def _ticks_between(low: float, high: float, least_step: float = 0) -> list[float]:
    if high - low < max(_SMALLEST_SPAN, abs(high) * 1e-12):
        return [high]
    power = max(10.0 ** math.floor(math.log10((high - low) / _MOST_TICKS)), least_step)
    step = next(power * each for each in (1, 2, 5, 10, 20) if (high - low) / (power * each) <= _MOST_TICKS - 1)
    return [step * number for number in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _label(tick: float, unit: Quantity) -> str:
    """Write a negative tick in the same form as its positive counterpart."""
    return ("-" if tick < 0 else "") + short(abs(tick), unit)
