"""Has each rank score its units, and merges their scores into the result."""

from collections.abc import Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from muster.wire.kinds.evaluate import EvaluateParams, EvaluateResult
from muster_workers.data.parquet import from_parquet, to_parquet
from muster_workers.inference.kind import TaskKind, UnitFacts, about_numerics, sha256_of
from muster_workers.inference.planning import (
    TaskPlan,
)
from muster_workers.inference.reading import may_change_unseen, names_a_file
from muster_workers.inference.scoring import decoded_for_task
from muster_workers.inference.stored_samples import from_rows
from muster_workers.interfaces.commits import Finished
from muster_workers.interfaces.kind import JobOutput
from muster_workers.interfaces.plans import Unit
from muster_workers.interfaces.predictions_file import PredictionsFile
from muster_workers.interfaces.samples import Sample
from muster_workers.interfaces.task import ReducingTask, Scores, as_64_bits
from muster_workers.interfaces.task_metrics import metrics_for
from muster_workers.kinds.evaluate import predictions
from muster_workers.kinds.evaluate.report import report
from muster_workers.metrics.intervals import RESAMPLES, estimate


class UnitScores(UnitFacts):
    scores: bytes
    """Parquet, or nothing if no sample could be read."""


class Evaluate(TaskKind[EvaluateParams, UnitScores]):
    partial_type = UnitScores

    def run_unit(self, plan: TaskPlan, unit: Unit, rows: pa.Table) -> UnitScores:
        scores, facts = self._run_task(plan, unit, from_rows(rows))
        return UnitScores(scores=b"" if scores is None else to_parquet(scores), **dict(facts))

    def revalidate(self, plan: TaskPlan, unit: Unit, found: Finished[UnitScores]) -> UnitScores | None:
        stored, earlier = from_rows(self.rows_of(unit)), found.partial
        unread = earlier.unread
        if any(found.outdated or names_a_file(sample) for sample in stored if sample.number in unread):
            return None  # It may be readable now.
        if earlier.scores and any(map(may_change_unseen, stored)):
            rows = from_parquet(earlier.scores, ["index", "sample_hash"]).to_pydict()
            hashes = dict(zip(rows["index"], rows["sample_hash"], strict=True))
            filled = self._reader.filled([sample for sample in stored if sample.number in hashes])
            if any(self._task_type.sample_hash(sample) != hashes[sample.number] for sample in filled):
                return None
        if not found.outdated:
            return earlier
        task = self._task(plan)
        if earlier.factory_weights not in (None, task.model.facts.weights_sha256):
            return None
        carried = task.carry_over(self._reader.filled(stored), from_parquet(earlier.scores))
        return None if carried is None else earlier.model_copy(update={"scores": to_parquet(carried)})

    def merge(self, plan: TaskPlan, partials: Sequence[UnitScores]) -> JobOutput:
        params, task = self.params, self._task(plan)
        shared, task_metrics = self._shared_fields(plan, partials), metrics_for(self._spec)
        if isinstance(task, ReducingTask):
            stretches, scores = [1], [to_parquet(task.reduce())]
        else:
            stretches, scores = plan.contents.stretches, [each.scores for each in partials]
        with_units = predictions.publish(task, task_metrics, stretches, scores, has_parts=bool(plan.parts))
        table = with_units.drop_columns(predictions.UNIT)
        file = PredictionsFile(self.context.storage, self.context.artifacts["predictions.parquet"], task_metrics)
        summary = task.summarize(Scores(table, partial(self._fetch, plan, with_units), file))
        resamples = RESAMPLES if params.resamples is None else params.resamples
        metrics = task_metrics.of(table)
        estimates = {name: estimate(metric, len(table), params.seed, resamples) for name, metric in metrics.items()}
        estimates |= summary.estimates
        for name in (name for name, each in self._spec.metrics.items() if not (each.optional or name in estimates)):
            raise RuntimeError(f"The spec of {params.task} has the metric {name!r}, but its task gave no such column")
        undefined = [name for name, each in estimates.items() if each.value is None]
        provenance = self._provenance(plan, partials, sha256_of(as_64_bits(table, "sample_hash")), summary.versions)
        result = EvaluateResult(
            samples=len(table),
            truncated=summary.truncated,
            metrics={name: each.value for name, each in estimates.items()},
            intervals={name: each.interval for name, each in estimates.items()},
            interval_methods={name: each.method for name, each in estimates.items() if each.method and each.interval},
            predictions_sha256=sha256_of(task.hashed(table)),
            samples_per_s=len(table) / self._seconds(partials),
            provenance=provenance,
            warnings=[
                *task.model.facts.warnings,
                *plan.warnings,
                *summary.warnings,
                *about_numerics(provenance),
                *(f"`{name}` is undefined or infinite on this data" for name in undefined),
            ],
            **shared,
            **summary.fields,
        )
        return JobOutput(result, report=report(result, self._spec, summary.report))

    def _fetch(self, plan: TaskPlan, table: pa.Table, rows: Sequence[int]) -> list[Sample]:
        numbers, units = ([table[name][row].as_py() for row in rows] for name in ("index", predictions.UNIT))
        found = []
        for unit in set(units):
            stored = self.rows_of(plan.units[unit])
            found += from_rows(stored.filter(pc.is_in(stored["index"], pa.array(numbers))))
        by_number = {each.number: each for each in self._reader.filled(sorted(found, key=lambda each: each.number))}
        return [decoded_for_task(by_number[number], self.params) for number in numbers]
