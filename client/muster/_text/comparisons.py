"""Comparisons and rankings as rows of text, which a terminal, Markdown and a report each lay out in their own way."""

from collections.abc import Iterator, Mapping

from muster._text.rounding import readable, rounded, with_range
from muster._text.settings import settings_text
from muster._text.summary import brief_uri
from muster.wire.comparisons import Comparison, Difference
from muster.wire.jobs import State
from muster.wire.kinds.sweep import SweepResult, SweepRow
from muster.wire.leaderboard import LeaderboardTable

HEADER = ("A", "B", "B - A", "95% interval", "p", "B is")


def difference_row(each: Difference) -> tuple[str, ...]:
    sides = [readable(each.a), readable(each.b)] if each.a is None or each.b is None else rounded([each.a, each.b], 5)
    finding = each.finding(each.better) if each.better else ""
    return *sides, *with_range(each.difference, each.interval, "+"), p_text(each.p_value), finding


def slice_rows(comparison: Comparison, column: str, metric: str) -> Iterator[tuple[str, ...]]:
    """Yield each slice's value and size, and then its difference."""
    for value, own in comparison.slices[column].items():
        if metric in own.metrics:
            yield value or "(empty)", f"{own.samples:,}{' (small)' * own.small}", *difference_row(own.metrics[metric])


def flips_text(comparison: Comparison) -> str:
    counts = comparison.right_only_in_a, comparison.right_only_in_b
    return "Only A gets {:,} right, and only B {:,}.".format(*counts) * any(counts)


def p_text(p_value: float | None) -> str:
    return "" if p_value is None else "<0.001" if p_value < 0.001 else f"{p_value:.3g}"


def standing(result: SweepResult, row: SweepRow) -> str:
    """Return how a sweep's row stands to the best."""
    if row.state != State.SUCCEEDED:
        return row.state
    if result.better and row.job == result.best.job:
        return "best"
    words: Mapping[bool | None, str] = {True: "tied with the best", False: "worse", None: ""}
    return words[row.tied_with_best]


def board_title(table: LeaderboardTable) -> str:
    return " on ".join(filter(None, [table.task, brief_uri(table.data or "")]))


def board_note(table: LeaderboardTable) -> str:
    order = f"{table.better} wins" if table.better else "not ranked; write :higher or :lower after the metric's name"
    shown = f"The best {len(table.rows):,} of {table.total:,} jobs. " * (len(table.rows) < table.total)
    scoring = f"{table.samples:,} samples with the hash {table.data_sha256[:8]}, {settings_text(table.scoring)}"
    return f"{shown}By {table.metric}: {order}. {scoring}."
