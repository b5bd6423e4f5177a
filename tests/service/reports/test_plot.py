from itertools import pairwise

from hypothesis import given, seed
from hypothesis import strategies as st

from muster_service.reports import plot
from muster_workers.base import blocks


@given(st.lists(st.tuples(st.floats(1e-3, 1e12), st.just(0) | st.floats(1e-6, 1e12)), min_size=1), st.booleans())
def test_a_plot_keeps_every_point_inside_and_in_order(points, logarithmic):
    drawn = plot.plot(blocks.Lines("", {"": points}, "bytes", "bytes", logarithmic))
    assert all(0 <= x <= 100 and 0 <= y <= 100 for x, y, _ in drawn.series[""])
    assert all(before[0] <= after[0] for before, after in pairwise(drawn.series[""]))
    assert 2 <= len(drawn.y_ticks) <= 7


def drawn_of(points, logarithmic=False, unit="count"):
    return plot.plot(blocks.Lines("", {"": points}, unit, unit, logarithmic))


def axes(size):
    """Return a strategy for one axis's values: mixed, negative, constant or all zero."""
    mixed, negative = st.floats(-1e12, 1e12), st.floats(-1e12, 0)
    varying = [st.lists(values, min_size=size, max_size=size) for values in (mixed, negative)]
    return st.one_of(*varying, (mixed | st.just(0)).map(lambda value: [value] * size))


@seed(0)
@given(st.integers(1, 8).flatmap(lambda size: st.tuples(axes(size), axes(size))), st.booleans())
def test_values_of_any_sign_stay_inside_and_keep_their_order_on_both_axes(values, logarithmic):
    points = sorted(zip(*values, strict=True))
    drawn = drawn_of(points, logarithmic)
    xs, ys, _ = zip(*drawn.series[""], strict=True)
    assert all(0 <= x <= 100 for x in [*xs, *drawn.x_ticks])
    assert all(0 <= y <= 100 for y in [*ys, *drawn.y_ticks])
    assert list(xs) == sorted(xs)
    by_value = [y for _, y in sorted(zip((value for _, value in points), ys, strict=True))]
    assert by_value == sorted(ys, reverse=True)
    assert 2 <= len(set(drawn.y_ticks.values())) == len(drawn.y_ticks) <= 7
    assert "0" in drawn.y_ticks.values()


def test_a_point_lies_on_the_ticks_that_name_its_values():
    drawn = drawn_of([(-0.004, 200), (0, 0), (0.002, -400)], unit="seconds")
    assert [(drawn.x_ticks[x], drawn.y_ticks[y]) for x, y, _ in drawn.series[""]] == [
        ("-4 ms", "0:03:20"),
        ("0 s", "0 s"),
        ("2 ms", "-0:06:40"),
    ]


@given(st.dictionaries(st.integers(-(2**63), 2**63 - 1), st.floats(), min_size=1))
def test_a_curve_of_any_numbers_stays_inside_and_leaves_gaps_for_those_that_are_not_finite(values):
    drawn = plot.curve(sorted(values.items()))
    points = [point for stretch in drawn.stretches for point in stretch]
    assert len(points) == sum(abs(value) < 1e300 for value in values.values())
    assert all(plot.CURVE_LEFT <= x <= plot.CURVE_RIGHT and plot.CURVE_TOP <= y <= plot.CURVE_BOTTOM for x, y in points)


def test_a_curves_axes_fit_its_values():
    drawn = plot.curve([(1000, 2.31), (1001, float("nan")), (1002, 2.27)])
    assert (list(drawn.x_ticks.values()), drawn.last) == (["1,000", "1,001", "1,002"], "2.27 at step 1,002")
    assert (len(drawn.stretches), next(iter(drawn.y_ticks.values()))) == (2, "2.27")


@given(st.lists(st.tuples(st.floats(-1e99, 1e99), st.floats(allow_nan=False, allow_infinity=False)), min_size=1))
def test_a_trend_keeps_any_values_and_their_intervals_inside(points):
    drawn = plot.trend(blocks.Trend("", {"": [blocks.Point(x, y, (min(y, y / 2), max(y, y / 2))) for x, y in points]}))
    assert all(0 <= x <= 100 and 0 <= high <= y <= low <= 100 for x, y, (low, high) in drawn.series[""])


def test_learning_rates_lie_evenly():
    drawn = plot.trend(blocks.Trend("", {"": [blocks.Point(rate, 1, None) for rate in (1e-2, 1e-4, 1e-3)]}))
    assert drawn.x_ticks == {0: "0.0001", 50: "0.001", 100: "0.01"}
