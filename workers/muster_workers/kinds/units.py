"""Plan, pull, commit, gather: the same answer on any number of ranks, and across faults."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Generic, Literal, TypeVar

import pyarrow as pa
from pydantic import BaseModel

from muster_workers.assignment import Artifacts
from muster_workers.data.parquet import from_parquet, to_parquet
from muster_workers.iterators import mapped
from muster_workers.kinds.base import Findings, Kind, P
from muster_workers.storage import Missing, layout

_STORING_THREADS = 4


class Unit(BaseModel):
    number: int
    size: int
    input_sha256: str


class Plan(BaseModel):
    """Everything that decides the result, beside the params. It never depends on the number of ranks."""

    format_version: Literal[1] = 1
    units: list[Unit]

    @property
    def rows(self) -> int:
        return sum(unit.size for unit in self.units)


class Partial(BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    """One unit's share of the result: sums, counts and rows, never means."""


PlanT = TypeVar("PlanT", bound=Plan)
PartialT = TypeVar("PartialT", bound=Partial)


class Commit(BaseModel, Generic[PartialT]):
    """Stored after a unit's artifacts. A unit is finished once its commit exists."""

    format_version: Literal[1] = 1
    partial: PartialT
    artifacts: Artifacts


class UnitKind(Kind[P], Generic[P, PlanT, PartialT]):
    plan_type: type[PlanT]
    partial_type: type[PartialT]
    counts: str
    """What progress calls the rows."""

    @abstractmethod
    def plan(self) -> PlanT:
        """Pin whatever may change, and `cut` the input into units. Runs once a job, on rank 0."""

    @abstractmethod
    def run_unit(self, plan: PlanT, unit: Unit, rows: pa.Table) -> PartialT:
        """Do one unit, and advance the meter by its size. It may run again after a fault."""

    @abstractmethod
    def merge(self, plan: PlanT, partials: Sequence[PartialT]) -> Findings:
        """Combine every unit's partial result, in unit order. Runs on rank 0."""

    def worth_redoing(self, partial: PartialT) -> bool:
        """Whether a `retry` should reopen this finished unit."""
        return False

    def survey(self) -> None:
        """Runs on every rank just before `plan`, for any reading that rank 0 should not do alone."""

    def cut(self, chunks: Iterable[Sequence[Sequence[Any]]], schema: pa.Schema) -> list[Unit]:
        """Store each chunk of rows as a unit, so that a rank reads only its own and the source may change."""

        def store(chunk: Sequence[Sequence[Any]]) -> tuple[int, str]:
            data = to_parquet(pa.table(list(map(list, zip(*chunk, strict=True))), schema=schema))
            sha256 = hashlib.sha256(data).hexdigest()
            self.context.storage.put(layout.unit_input_key(self._job_id, sha256), data)
            self.context.meter.beat()
            return len(chunk), sha256

        stored = enumerate(mapped(store, chunks, _STORING_THREADS))
        return [Unit(number=number, size=size, input_sha256=sha256) for number, (size, sha256) in stored]

    def rows_of(self, unit: Unit) -> pa.Table:
        return from_parquet(self.context.storage.get(layout.unit_input_key(self._job_id, unit.input_sha256)))

    def run(self) -> Findings | None:
        group = self.context.group
        leads = group.rank == 0
        plan: PlanT | None = group.broadcast(self._stored_plan() if leads else None)
        if plan is None:
            self.survey()
            plan = group.broadcast(self._new_plan() if leads else None)
        finished = group.broadcast(self._finished_units(plan) if leads else None)
        self.context.meter.expect(plan.rows, self.counts)
        mine = {}
        plan_hash = _hash(plan)
        for number in group.pull(len(plan.units)):
            commit = self._finish(plan, plan_hash, plan.units[number], finished.get(number))
            mine[number] = commit.partial, commit.artifacts
        shares = group.gather({} if leads else mine)  # sending its own to itself would take several copies
        if not leads:
            return None
        everyones = {number: done for share in (mine, *shares) for number, done in share.items()}
        in_order = [everyones[unit.number] for unit in plan.units]
        for _, artifacts in in_order:
            self.context.artifacts |= artifacts
        return self.merge(plan, [partial for partial, _ in in_order])

    @property
    def _job_id(self) -> str:
        return self.context.assignment.job_id

    def _stored_plan(self) -> PlanT | None:
        try:
            return self.plan_type.model_validate_json(self.context.storage.get(layout.plan_key(self._job_id)))
        except Missing:
            return None

    def _new_plan(self) -> PlanT:
        """A retry plans anew too. If its input has changed, so has the hash, and nothing is reused."""
        plan = self.plan()
        self.context.storage.put(layout.plan_key(self._job_id), plan.model_dump_json().encode())
        return plan

    def _finished_units(self, plan: PlanT) -> dict[int, str]:
        """For each, the job that holds it."""
        storage = self.context.storage
        finished = {
            int(name.removesuffix(".json")): job_id
            for job_id in reversed([self._job_id, *self.context.assignment.earlier_jobs])
            for name in storage.children(layout.units_folder(job_id, _hash(plan)))
        }
        print(f"Planned {plan.rows:,} {self.counts}. Units finished so far: {len(finished):,} of {len(plan.units):,}")
        return finished

    def _finish(self, plan: PlanT, plan_hash: str, unit: Unit, holder: str | None) -> Commit[PartialT]:
        storage = self.context.storage
        commit = self._reuse(holder, plan_hash, unit) if holder else None
        if commit:
            self.context.meter.advance(unit.size)
        else:
            partial = self.run_unit(plan, unit, self.rows_of(unit))
            commit = self._commit_type(partial=partial, artifacts=self.context.take_artifacts())
            holder = None
        if holder != self._job_id:
            storage.put(_commit_key(self._job_id, plan_hash, unit), commit.model_dump_json().encode())
        print(f"Unit {unit.number} {'reused' if holder else 'done'}: {unit.size:,} {self.counts}")
        return commit

    def _reuse(self, holder: str, plan_hash: str, unit: Unit) -> Commit[PartialT] | None:
        storage = self.context.storage
        try:
            commit = self._commit_type.model_validate_json(storage.get(_commit_key(holder, plan_hash, unit)))
            if holder == self._job_id:
                return commit
            if self.worth_redoing(commit.partial):
                return None
            for name, stored in commit.artifacts.items():  # copied, so that either job can be deleted
                key = self.context.artifact_key(name)
                storage.copy(stored.key, key)
                commit.artifacts[name] = stored.model_copy(update={"key": key})
            return commit
        except Missing:  # the earlier job was deleted just now
            return None

    @property
    def _commit_type(self) -> type[Commit[PartialT]]:
        return Commit[self.partial_type]  # type: ignore[name-defined]


def _hash(plan: Plan) -> str:
    return hashlib.sha256(plan.model_dump_json().encode()).hexdigest()


def _commit_key(job_id: str, plan_hash: str, unit: Unit) -> str:
    return f"{layout.units_folder(job_id, plan_hash)}/{unit.number}.json"
