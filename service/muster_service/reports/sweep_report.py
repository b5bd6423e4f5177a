"""A sweep's report: its ranking, and its metric over the swept value."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from muster._text.comparisons import standing
from muster._text.settings import swept_text
from muster.wire.jobs import State
from muster.wire.kinds.sweep import SweepResult, SweepRow
from muster_workers.base.blocks import Block, Estimates, Figures, Point, Row, Table, Trend, warnings
from muster_workers.base.numbers import exact

_NUMBER = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?(?:e-?[0-9]{1,2})?)")
_MOST_SERIES = 7


def sweep_report(result: SweepResult, matrix: Mapping[str, object]) -> Iterator[Block]:
    metric, rows = result.metric or "", result.rows
    succeeded = [row for row in rows if row.state == State.SUCCEEDED]
    figures = {"Succeeded": f"{len(succeeded):,} of {len(rows):,}"}
    if result.better:
        best = {f"Best {metric}": exact(result.best.metrics[metric]), "With": swept_text(result.best.values, matrix)}
        tied = [row.tied_with_best for row in rows[1:] if row.tied_with_best is not None]
        figures = best | ({"Tied with it": f"{sum(tied):,} of {len(tied):,}"} if tied else {}) | figures
    yield Figures("", figures)
    yield warnings(result.warnings)
    yield from _trends([row for row in rows if row.metrics.get(metric) is not None], metric, matrix)
    ranking = [
        Row(
            swept_text(row.values, matrix),
            row.metrics.get(metric),
            row.intervals.get(metric),
            row.job,
            standing(result, row),
        )
        for row in rows
    ]
    reference = result.best.metrics[metric] if result.better else None
    title = "Ranking" if result.better else "Jobs"
    yield Estimates(title, ranking, ("Values", metric, "Job"), reference, lists_jobs=True, note=_about_order(result))
    failures = [(swept_text(row.values, matrix), row.job, row.error) for row in rows if row.error]
    yield Table("Failures", failures, ("Values", "Job", "Error"))


def _about_order(result: SweepResult) -> str:
    if not result.better:
        return ""
    order = f"{result.better.capitalize()} is better."
    if not (compared := sum(row.p_value is not None for row in result.rows)):
        return order
    return (
        f"{order} A tied row cannot be told from the best: their difference, taken sample by sample, is not "
        f"significant at 5% once all pairs of the {compared + 1:,} rows are allowed for. "
        "So a row can be worse although its interval holds the best value."
    )


def _trends(rows: Sequence[SweepRow], metric: str, matrix: Mapping[str, object]) -> Iterator[Block]:
    """Yield a chart for each field whose values have an order, with a line for each combination of the others."""
    for field in matrix:
        if len(set(xs := _positions([row.values[field] for row in rows]))) < 2:
            continue
        series = defaultdict[str, list[Point]](list)
        for x, row in zip(xs, rows, strict=True):
            others = {name: value for name, value in row.values.items() if name != field}
            series[swept_text(others, matrix)].append(Point(x, row.metrics[metric] or 0, row.intervals.get(metric)))
        notes = [
            "The bars are 95% intervals." * any(row.intervals.get(metric) for row in rows),
            f"These are the best {_MOST_SERIES} of {len(series):,} lines." * (len(series) > _MOST_SERIES),
        ]
        shown = dict(list(series.items())[:_MOST_SERIES])
        yield Trend(f"{metric} over {field.removeprefix('params.')}", shown, note=" ".join(notes).strip())


def _positions(values: Sequence[object]) -> list[float]:
    """Return the values if they are numbers, or the one number in which they differ, as in `epoch3.pt`."""
    if all(isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e100 for value in values):
        return [float(str(value)) for value in values]
    parts = [_NUMBER.split(str(value)) for value in values]
    if len(set(map(len, parts))) != 1:
        return []
    differing = [place for place, own in enumerate(zip(*parts, strict=True)) if len(set(own)) > 1]
    return [float(own[differing[0]]) for own in parts] if len(differing) == 1 and differing[0] % 2 else []
