"""Comparisons, sweeps, slices and the leaderboard, as text for a terminal and as Markdown."""

from collections.abc import Iterator, Mapping, Sequence

from muster._text.comparisons import (
    HEADER,
    board_note,
    board_title,
    difference_row,
    flips_text,
    p_text,
    slice_rows,
    standing,
)
from muster._text.markdown import literal, markdown_table
from muster._text.rounding import with_range
from muster._text.settings import settings_text, swept_text
from muster._text.summary import brief_uri
from muster.cli.tables import harmless, print_table
from muster.wire.comparisons import Comparison, Verdict
from muster.wire.kinds.evaluate import Slice
from muster.wire.kinds.sweep import SweepResult
from muster.wire.leaderboard import LeaderboardTable

_MOST_SLICES = 50
_BOARD_HEADER = ("Rank", "Job", "Model", "Value", "95% interval", "Name", "Differs in")


def print_comparison(comparison: Comparison, verdicts: Sequence[Verdict] = ()) -> None:
    print(f"A is {comparison.a} and B is {comparison.b}, on {comparison.samples:,} samples.\n")
    rows = [(*row, comparison.metrics[row[0]].interval_method or "") for row in _metric_rows(comparison, verdicts)]
    print_table([_capitals("Metric", *HEADER[:-1], "Method"), *((*row[:-2], row[-1]) for row in rows)], "<>>>")
    for column, metric, by_slice in _slice_tables(comparison, verdicts):
        print()
        print_table(
            [(f"{metric} by {column}", *_capitals("Samples", *HEADER[:-1])), *(row[:-1] for row in by_slice)], "<>>>>"
        )
    if counts := flips_text(comparison):
        print(f"\n{counts}")
    if comparison.flipped:
        flips = [
            (
                str(each.index),
                each.right_in.upper(),
                *(text[:30] for text in (each.label or "", each.a, each.b)),
                each.sample,
            )
            for each in comparison.flipped
        ]
        print_table([("INDEX", "RIGHT", "LABEL", "A", "B", "SAMPLE"), *flips])
    _print_warnings(comparison.warnings)
    for each in verdicts:
        print(f"\n{harmless(each.metric)}: {each.finding}. {_sentence(each)}")


def comparison_markdown(comparison: Comparison, verdicts: Sequence[Verdict]) -> str:
    parts = [f"{literal(each.metric)}: **{each.finding}**. {_sentence(each)}" for each in verdicts]
    parts.append(f"A is job `{comparison.a}` and B is job `{comparison.b}`, on {comparison.samples:,} samples.")
    rows = [(literal(name), *row) for name, *row in _metric_rows(comparison, verdicts)]
    parts.append(markdown_table([("Metric", *HEADER), *rows], "<>>>"))
    for column, metric, by_slice in _slice_tables(comparison, verdicts):
        header = (f"{literal(metric)} by {literal(column)}", "Samples", *HEADER)
        parts.append(markdown_table([header, *((literal(value), *row) for value, *row in by_slice)], "<>>>>"))
    parts += [flips_text(comparison), *(f"Warning: {literal(each)}" for each in comparison.warnings)]
    return "\n\n".join(filter(None, parts))


def print_sweep(result: SweepResult, matrix: Mapping[str, object]) -> None:
    metric = result.metric or ""
    rows = [
        (
            row.job,
            *(with_range(row.metrics[metric], row.intervals.get(metric)) if metric in row.metrics else ("", "")),
            p_text(row.p_value),
            standing(result, row),
            swept_text(row.values, matrix),
        )
        for row in result.rows
    ]
    header = ("JOB", metric, "95% INTERVAL", "P", "STANDING", "VALUES")
    filled = [column for column in range(len(header)) if any(row[column] for row in rows)]
    print_table([[row[column] for column in filled] for row in (header, *rows)])
    _print_warnings(result.warnings)


def print_slices(column: str, slices: Mapping[str, Slice], metric: str) -> None:
    rows = [
        (
            value or "(empty)",
            f"{own.samples:,}",
            *with_range(own.metrics.get(metric), own.intervals.get(metric)),
            "small" * own.small,
        )
        for value, own in slices.items()
    ]
    print_table([(column, "SAMPLES", metric, "95% INTERVAL", ""), *rows[:_MOST_SLICES]], "<>>")
    if len(rows) > _MOST_SLICES:
        print(f"--json has {len(rows) - _MOST_SLICES:,} more.")


def print_leaderboard(tables: Sequence[LeaderboardTable]) -> None:
    if not tables:
        print("No ended evaluation matches.")
    for number, table in enumerate(tables):
        print("\n" * bool(number) + harmless(about_board(table)))
        print_table([_capitals(*_BOARD_HEADER), *_board_rows(table)], "><<>")


def leaderboard_markdown(tables: Sequence[LeaderboardTable]) -> str:
    def of_table(table: LeaderboardTable) -> str:
        rows = [(*row[:1], *map(literal, row[1:3]), *row[3:5], *map(literal, row[5:])) for row in _board_rows(table)]
        return f"{literal(about_board(table))}\n\n{markdown_table([_BOARD_HEADER, *rows], '><<>')}"

    return "\n\n".join(map(of_table, tables)) or "No ended evaluation matches."


def about_board(table: LeaderboardTable) -> str:
    return f"{board_title(table)}. {board_note(table)}"


def _board_rows(table: LeaderboardTable) -> Iterator[tuple[str, ...]]:
    for row in table.rows:
        name = " ".join(filter(None, [row.name, "(missed its `require`)" * (row.state == "failed")]))
        value, interval = with_range(row.value, row.interval)
        yield (
            str(row.rank or ""),
            row.job,
            brief_uri(row.model),
            value,
            interval,
            name,
            brief_uri(settings_text(row.differences)),
        )


def _metric_rows(comparison: Comparison, verdicts: Sequence[Verdict]) -> Iterator[tuple[str, ...]]:
    """A metric that is gated shows what the gate found, with its direction and its margin."""
    gated = {each.metric: each.finding for each in verdicts}
    for name, each in comparison.metrics.items():
        *figures, finding = difference_row(each)
        yield name, *figures, gated.get(name, finding)


def _slice_tables(
    comparison: Comparison, verdicts: Sequence[Verdict]
) -> Iterator[tuple[str, str, list[tuple[str, ...]]]]:
    for metric in [each.metric for each in verdicts] or [comparison.main_metric or ""]:
        for column in comparison.slices:
            rows = list(slice_rows(comparison, column, metric))
            more = [(f"and {len(rows) - _MOST_SLICES:,} more", *[""] * (len(HEADER) + 1))] * (len(rows) > _MOST_SLICES)
            yield column, metric, rows[:_MOST_SLICES] + more


def _sentence(verdict: Verdict) -> str:
    return f"{verdict.reason} ({verdict.better} wins). The gate {'passes' if verdict.passed else 'fails'}."


def _capitals(*names: str) -> tuple[str, ...]:
    return tuple(map(str.upper, names))


def _print_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        print(f"Warning: {harmless(warning)}")
