"""Has each rank store its units' predictions as shards. Rank 0 gathers only their counts and hashes."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from muster.wire.kinds.predict import PredictParams, PredictResult
from muster_workers.base.failures import BadInput
from muster_workers.data.parquet import from_parquet
from muster_workers.inference.kind import TaskKind, UnitFacts, about_numerics, sha256_of
from muster_workers.inference.planning import OrderedPlanner, TaskPlan
from muster_workers.inference.reading import may_change_unseen, names_a_file
from muster_workers.inference.scoring import unified
from muster_workers.inference.stored_samples import from_rows
from muster_workers.interfaces.commits import Finished
from muster_workers.interfaces.kept_columns import kept_arrays
from muster_workers.interfaces.kind import JobOutput
from muster_workers.interfaces.plans import Unit
from muster_workers.interfaces.samples import Sample
from muster_workers.interfaces.task import TRUNCATED, ReducingTask
from muster_workers.kinds.predict.output import Output
from muster_workers.kinds.predict.report import report
from muster_workers.kinds.predict.shards import save_shard, shard_name, shards_among


class Shard(UnitFacts):
    rows: int = 0
    truncated: int = 0
    data_sha256: str = ""
    serialized_schema: bytes = b""
    """Nothing if the unit stored no shard."""


class Predict(TaskKind[PredictParams, Shard]):
    partial_type = Shard
    planner_type = OrderedPlanner

    def carry_out(self, plan: TaskPlan) -> JobOutput | None:
        context, params = self.context, self.params
        if not params.output:
            return super().carry_out(plan)
        context.supersede()
        fingerprint = sha256_of([plan.sha256().encode(), params.model_dump_json(exclude={"output"}).encode()])
        (folder := Output(params.output, fingerprint, context)).check()
        if ended := super().carry_out(plan):
            ended = ended._replace(error=folder.claim())
        if ended and not ended.error:
            assert isinstance(ended.result, PredictResult)
            ended.result.dataset = params.output
        if context.group.broadcast(ended is not None and not ended.error):
            folder.fill([shards_among(context.artifacts)])
        return ended

    def run_unit(self, plan: TaskPlan, unit: Unit, rows: pa.Table) -> Shard:
        table, facts = self._run_task(plan, unit, samples := from_rows(rows))
        if table is None:
            return Shard(**dict(facts))
        if isinstance(self._task(plan), ReducingTask):
            return Shard(**dict(facts), data_sha256=_digest(table["sample_hash"].to_pylist()))
        skipped = {number for number, _, _ in facts.skipped}
        predicted = [sample for sample in samples if sample.number not in skipped]
        return self._saved(plan, shard_name(unit.number, len(plan.units)), table, predicted, facts)

    def revalidate(self, plan: TaskPlan, unit: Unit, found: Finished[Shard]) -> Shard | None:
        stored, earlier = from_rows(self.rows_of(unit)), found.partial
        unread, skipped = earlier.unread, {number for number, _, _ in earlier.skipped}
        if found.outdated or any(names_a_file(sample) for sample in stored if sample.number in unread):
            return None  # It may be readable now.
        if earlier.data_sha256 and any(map(may_change_unseen, stored)):
            filled = self._reader.filled([sample for sample in stored if sample.number not in skipped])
            if _digest(map(self._task_type.sample_hash, filled)) != earlier.data_sha256:
                return None
        return earlier

    def merge(self, plan: TaskPlan, partials: Sequence[Shard]) -> JobOutput:
        task, shared, written = self._task(plan), self._shared_fields(plan, partials), partials
        if isinstance(task, ReducingTask):
            written = [self._saved(plan, shard_name(0, 1), task.reduce(), [], partials[0])]
        schema = self._with_one_schema([each for each in written if each.serialized_schema])
        shards, samples = shards_among(self.context.artifacts), sum(each.rows for each in written)
        provenance = self._provenance(plan, partials, sha256_of(each.data_sha256.encode() for each in written), {})
        result = PredictResult(
            samples=samples,
            truncated=sum(each.truncated for each in written),
            dataset=f"job://{self.context.assignment.job_id}",
            shards=len(shards),
            bytes=sum(each.size for each in shards.values()),
            fields={field.name: str(field.type) for field in schema},
            predictions_sha256=sha256_of(each.sha256.encode() for each in shards.values()),
            samples_per_s=samples / self._seconds(partials),
            provenance=provenance,
            warnings=[*task.model.facts.warnings, *plan.warnings, *about_numerics(provenance)],
            **shared,
        )
        return JobOutput(result, report=report(result, self.context.storage, next(iter(shards.values()))))

    def _saved(self, plan: TaskPlan, name: str, table: pa.Table, samples: Sequence[Sample], facts: UnitFacts) -> Shard:
        """Save the task's rows as a shard, with the samples' kept columns."""
        outputs = {each: table[each] for each in table.column_names if each not in ("index", "sample", "sample_hash")}
        truncated = pc.sum(outputs.pop(TRUNCATED)).as_py() if TRUNCATED in outputs else 0
        kept = kept_arrays(samples, plan.contents.kept_schema, self.context.inputs, self.params.encoding)
        for column in (each for each in kept if each in outputs):
            raise BadInput(f"`keep` names {column!r}, which is also an output of {self.params.task}; leave it out")
        save_shard(self.context, name, shard := pa.table({"index": table["index"], **kept, **outputs}))
        return Shard(
            **{field: getattr(facts, field) for field in UnitFacts.model_fields},
            rows=len(shard),
            truncated=truncated,
            data_sha256=_digest(table["sample_hash"].to_pylist()),
            serialized_schema=shard.schema.serialize().to_pybytes(),
        )

    def _with_one_schema(self, written: Sequence[Shard]) -> pa.Schema:
        """Return the shards' schema. A custom task may give whole numbers in one and fractions in the next."""
        schemas = [pa.ipc.read_schema(pa.py_buffer(each.serialized_schema)) for each in written]
        schema, context = unified(schemas), self.context
        for own, (name, stored) in zip(schemas, shards_among(context.artifacts).items(), strict=True):
            if own != schema:
                tables = [schema.empty_table(), from_parquet(context.storage.get(stored.key))]
                # Under another key, since the unit's commit names the first for any retry.
                save_shard(context, f"widened/{name}", pa.concat_tables(tables, promote_options="permissive"))
                context.artifacts[name] = context.artifacts.pop(f"widened/{name}")
                context.meter.beat()
        return schema


def _digest(sample_hashes: Iterable[int]) -> str:
    return sha256_of([np.fromiter(sample_hashes, "<i8").tobytes()])
