"""An evaluation's report: its metrics with their intervals, what the task adds, and the provenance."""

from collections.abc import Iterable, Iterator

from muster.wire.kinds.evaluate import EvaluateResult
from muster.wire.specs import TaskSpec
from muster_workers.base.blocks import Block, Figures, Intervals, warnings
from muster_workers.base.numbers import exact
from muster_workers.inference.report import counts, origin_of


def report(result: EvaluateResult, task: TaskSpec, of_the_task: Iterable[Block]) -> Iterator[Block]:
    figures = {name: exact(value) for name, value in list(result.metrics.items())[:3] if name != "top5_accuracy"}
    yield Figures("", figures | counts(result))
    yield warnings(result.warnings)
    fractions = [name for name in result.metrics if name in task.metrics and task.metrics[name].is_fraction]
    rows = [(name, value, result.intervals.get(name)) for name, value in result.metrics.items()]
    yield Intervals("Metrics", rows, fractions, result.interval_methods)
    yield from of_the_task
    yield from origin_of(result)
