"""A comparison as blocks, for its page and for a gate's report."""

from collections.abc import Iterator

from muster._text.comparisons import HEADER, difference_row, flips_text
from muster.wire.comparisons import Comparison, Flip
from muster.wire.kinds.gate import GateResult
from muster_workers.base.blocks import (
    MOST_ROWS,
    Block,
    Estimates,
    Figures,
    Passage,
    Passages,
    Phrase,
    Row,
    Table,
    warnings,
)
from muster_workers.base.numbers import exact


def gate_report(result: GateResult) -> Iterator[Block]:
    verdict, comparison = result.verdict, result.comparison
    figures = {"Gate": "passed" if verdict.passed else "failed", verdict.metric: verdict.finding}
    note = f"{verdict.reason}. A is the baseline, job {comparison.a}, and B is job {comparison.b}."
    yield Figures("", figures | {"Samples": exact(comparison.samples)}, note=note)
    yield from comparison_report(comparison, verdict.metric)


def comparison_report(comparison: Comparison, metric: str | None) -> Iterator[Block]:
    """The slices show `metric`."""
    yield warnings(comparison.warnings)
    rows = [(name, *difference_row(each)) for name, each in comparison.metrics.items()]
    yield Table("Metrics", rows, ("Metric", *HEADER), note="Each difference is taken sample by sample.")
    for column, slices in comparison.slices.items():
        shown = set(sorted(slices, key=lambda value: -slices[value].samples)[:MOST_ROWS])
        by_slice = [
            Row(value or "(empty)", each.difference, each.interval, own.samples, remark)
            for value, own in slices.items()
            if value in shown and (each := own.metrics.get(metric or ""))
            for remark in [", ".join(filter(None, [each.better and each.finding(each.better), "small" * own.small]))]
        ]
        note = "The line marks no difference. Of many slices, one in twenty misses it by chance."
        yield Estimates(f"{metric} by {column}", by_slice, (column, "B - A", "Samples"), 0, note=note)
    more = f" These are the first {len(comparison.flipped):,}."
    is_cut = len(comparison.flipped) < comparison.right_only_in_a + comparison.right_only_in_b
    passages = list(map(_passage, comparison.flipped))
    yield Passages("Samples that changed", passages, note=flips_text(comparison) + more * is_cut)


def _passage(flip: Flip) -> Passage:
    answers = {
        side.upper(): [Phrase(answer or "(empty)", *(("right",) * 2 if side == flip.right_in else ("wrong",) * 2))]
        for side, answer in {"a": flip.a, "b": flip.b}.items()
    }
    given = flip.context | ({} if flip.label is None else {"Target": flip.label})
    return Passage(flip.sample, {name: [Phrase(text)] for name, text in given.items() if name not in answers} | answers)
