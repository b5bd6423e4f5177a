"""An evaluation's report: its metrics with their intervals, its slices, what the task adds, and the provenance."""

from collections.abc import Iterable, Iterator, Mapping

from muster.wire.kinds.evaluate import SMALL_SLICE, EvaluateParams, EvaluateResult, Slice
from muster.wire.metrics import main_metric
from muster_workers.base.blocks import MOST_ROWS, Block, Estimates, Figures, Intervals, Row, Table, warnings
from muster_workers.base.numbers import exact
from muster_workers.inference.report import counts, origin_of


def report(result: EvaluateResult, params: EvaluateParams, of_the_task: Iterable[Block]) -> Iterator[Block]:
    task = params.task_spec
    figures = {name: exact(value) for name, value in list(result.metrics.items())[:3] if name != "top5_accuracy"}
    yield Figures("", figures | counts(result))
    yield warnings(result.warnings)
    required = [
        (name, str(wanted), value := result.metrics.get(name), "met" if wanted.is_met_by(value) else "NOT MET")
        for name, wanted in params.require.items()
    ]
    yield Table("Requirements", required, ("Metric", "Must be", "Value", ""))
    fractions = [name for name in result.metrics if name in task.metrics and task.metrics[name].is_fraction]
    rows = [(name, value, result.intervals.get(name)) for name, value in result.metrics.items()]
    yield Intervals("Metrics", rows, fractions, result.interval_methods)
    if metric := main_metric(result.metrics, task, result.directions):
        for column, slices in result.slices.items():
            yield _slices(column, slices, metric, result)
    yield from of_the_task
    yield from origin_of(result)


def _slices(column: str, slices: Mapping[str, Slice], metric: str, result: EvaluateResult) -> Block:
    """Show the main metric of the largest slices, beside that of all samples."""
    shown = set(sorted(slices, key=lambda value: -slices[value].samples)[:MOST_ROWS])
    rows = [
        Row(
            value or "(empty)", each.metrics.get(metric), each.intervals.get(metric), each.samples, "small" * each.small
        )
        for value, each in slices.items()
        if value in shown
    ]
    notes = [
        "The line marks the value on all samples.",
        f"A small slice has fewer than {SMALL_SLICE} samples." * any(row.remark for row in rows),
        f"These are the largest of {len(slices):,}." * (len(rows) < len(slices)),
        "result.json has every metric of each slice.",
    ]
    note = " ".join(filter(None, notes))
    return Estimates(f"{metric} by {column}", rows, (column, metric, "Samples"), result.metrics[metric], note=note)
