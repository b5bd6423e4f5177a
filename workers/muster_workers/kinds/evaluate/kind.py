"""Has each rank score its units, and merges their scores into the result."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from muster.wire.jobs import ErrorCode, JobError
from muster.wire.kinds.evaluate import SMALL_SLICE, EvaluateParams, EvaluateResult, Slice
from muster.wire.metrics import direction_of
from muster_workers.base.iterators import mapped
from muster_workers.data.parquet import from_parquet, to_parquet
from muster_workers.inference.kind import TaskKind, UnitFacts, about_numerics, sha256_of
from muster_workers.inference.planning import TaskPlan
from muster_workers.inference.reading import may_change_unseen, names_a_file
from muster_workers.inference.scoring import decoded_for_task
from muster_workers.inference.stored_samples import from_rows
from muster_workers.interfaces.commits import Finished
from muster_workers.interfaces.kept_columns import kept_arrays
from muster_workers.interfaces.kind import JobOutput
from muster_workers.interfaces.plans import Unit
from muster_workers.interfaces.predictions_file import PredictionsFile
from muster_workers.interfaces.samples import Sample
from muster_workers.interfaces.slices import rows_by_value
from muster_workers.interfaces.task import ReducingTask, Scores, Summary, as_64_bits
from muster_workers.interfaces.task_metrics import metrics_for
from muster_workers.kinds.evaluate import predictions
from muster_workers.kinds.evaluate.report import report
from muster_workers.metrics.intervals import RESAMPLES, Estimate, estimate

_READING_THREADS = 4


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
        with_units, slice_columns = predictions.publish(
            task, task_metrics, stretches, scores, partial(self._kept, plan), has_parts=bool(plan.parts)
        )
        table = with_units.drop_columns(predictions.UNIT)
        file = PredictionsFile(self.context.storage, self.context.artifacts["predictions.parquet"], task_metrics)
        summary = task.summarize(Scores(table, partial(self._fetch, plan, with_units), file))
        estimates = self._estimates(table) | summary.estimates
        for name in (name for name, each in self._spec.metrics.items() if not (each.optional or name in estimates)):
            raise RuntimeError(f"The spec of {params.task} has the metric {name!r}, but its task gave no such column")
        undefined = [name for name, each in estimates.items() if each.value is None]
        slices = {name: self._slices(column, table, summary) for name, column in slice_columns.items()}
        directions = {
            name: direction_of(name, self._spec, summary.directions | params.directions) for name in estimates
        }
        provenance = self._provenance(plan, partials, sha256_of(as_64_bits(table, "sample_hash")), summary.versions)
        result = EvaluateResult(
            samples=len(table),
            truncated=summary.truncated,
            metrics={name: each.value for name, each in estimates.items()},
            intervals={name: each.interval for name, each in estimates.items()},
            interval_methods={name: each.method for name, each in estimates.items() if each.method and each.interval},
            directions={name: direction for name, direction in directions.items() if direction},
            slices=slices,
            predictions_sha256=sha256_of(task.hashed(table)),
            samples_per_s=len(table) / self._seconds(partials),
            provenance=provenance,
            warnings=[
                *task.model.facts.warnings,
                *plan.warnings,
                *summary.warnings,
                *about_numerics(provenance),
                *(f"`{name}` is undefined or infinite on this data" for name in undefined),
                *_about_small(slices),
            ],
            **shared,
            **summary.fields,
        )
        unmet = ". ".join(params.unmet(result.metrics))
        error = JobError(code=ErrorCode.CHECK_FAILED, message=unmet) if unmet else None
        return JobOutput(result, error, report(result, params, summary.report))

    def _estimates(self, table: pa.Table) -> dict[str, Estimate]:
        seed, resamples = self.params.seed, RESAMPLES if self.params.resamples is None else self.params.resamples
        metrics = metrics_for(self._spec).of(table)
        return {name: estimate(metric, len(table), seed, resamples) for name, metric in metrics.items()}

    def _slices(self, column: pa.ChunkedArray, table: pa.Table, summary: Summary) -> dict[str, Slice]:
        found = {}
        for value, rows in rows_by_value(column).items():
            estimates = self._estimates(table.take(rows))
            estimates = {name: each for name, each in estimates.items() if name not in summary.estimates}
            estimates |= summary.estimates_on(rows)
            found[value] = Slice(
                samples=len(rows),
                small=len(rows) < SMALL_SLICE,
                metrics={name: each.value for name, each in estimates.items()},
                intervals={name: each.interval for name, each in estimates.items()},
            )
            self.context.meter.beat()
        return found

    def _kept(self, plan: TaskPlan, rows: pa.Table) -> dict[str, pa.Array]:
        if not plan.contents.kept_schema:
            return {}
        return kept_arrays(
            self._stored(plan, rows), plan.contents.kept_schema, self.context.inputs, self.params.encoding
        )

    def _fetch(self, plan: TaskPlan, table: pa.Table, rows: Sequence[int]) -> list[Sample]:
        found = self._stored(plan, table.take(pa.array(rows, pa.int64())))
        by_number = {each.number: each for each in self._reader.filled(sorted(found, key=lambda each: each.number))}
        return [decoded_for_task(by_number[each.number], self.params) for each in found]

    def _stored(self, plan: TaskPlan, rows: pa.Table) -> list[Sample]:
        """Return the samples of some rows of the scores, as the plan has them."""
        numbers, units = rows["index"], [plan.units[unit] for unit in pc.unique(rows[predictions.UNIT]).to_pylist()]
        by_number = {
            sample.number: sample
            for stored in mapped(self.rows_of, units, _READING_THREADS)
            for sample in from_rows(stored.filter(pc.is_in(stored["index"], numbers.combine_chunks())))
        }
        return [by_number[number] for number in numbers.to_pylist()]


def _about_small(slices: Mapping[str, Mapping[str, Slice]]) -> Iterator[str]:
    for column, own in slices.items():
        if small := sum(each.small for each in own.values()):
            yield (
                f"Of the {len(own):,} slices of {column!r}, {small:,} {'is' if small == 1 else 'are'} small, "
                f"with fewer than {SMALL_SLICE} samples"
            )
