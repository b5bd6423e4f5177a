"""Plan, pull, commit, gather: the same answer on any number of ranks, and across faults."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Generic

import pyarrow as pa

from muster_workers.interfaces.commits import Commits, Finished, PartialT
from muster_workers.interfaces.kind import JobOutput, P
from muster_workers.interfaces.plans import PlannedKind, PlanT, Unit


class UnitKind(PlannedKind[P, PlanT], Generic[P, PlanT, PartialT]):
    """A kind whose work is cut into units, which each rank pulls and does one after another."""

    partial_type: type[PartialT]

    @abstractmethod
    def counts(self, plan: PlanT) -> str:
        """Return what progress calls the rows."""

    @abstractmethod
    def run_unit(self, plan: PlanT, unit: Unit, rows: pa.Table) -> PartialT:
        """Do one unit, and advance the meter by its size. It may run again after a fault."""

    @abstractmethod
    def merge(self, plan: PlanT, partials: Sequence[PartialT]) -> JobOutput:
        """Combine every unit's partial result, in unit order. Runs on rank 0."""

    @abstractmethod
    def revalidate(self, plan: PlanT, unit: Unit, found: Finished[PartialT]) -> PartialT | None:
        """Return an inherited unit's partial result in today's form, or None if the unit must be done again."""

    def reads_ahead(self, plan: PlanT) -> bool:
        """Return whether this rank is to pull each unit while it still does the one before."""
        return False

    def expect(self, plan: PlanT, unit: Unit) -> None:
        """Note the unit that `run_unit` will get after the one that begins now. It needs `reads_ahead`."""

    def run(self) -> JobOutput | None:
        return self.carry_out(self.agreed_plan())

    def carry_out(self, plan: PlanT) -> JobOutput | None:
        """Do this rank's share of the units, and on rank 0 merge all."""
        group = self.context.group
        commits = Commits(self.context, plan, self.counts(plan))
        mine = {number: self._finish(plan, plan.units[number], commits) for number in self._pulled(plan, commits)}
        everyones = group.merge(mine)
        if group.rank != 0:
            return None
        for finished in everyones.values():
            self.context.artifacts |= finished.artifacts
        return self.merge(plan, [finished.partial for finished in everyones.values()])

    def _pulled(self, plan: PlanT, commits: Commits) -> Iterator[int]:
        numbers = self.context.group.pull(len(plan.units))
        if not self.reads_ahead(plan):
            yield from numbers
            return
        for number, following in pairwise(chain(numbers, [-1])):
            if following >= 0 and not commits.has(number) and not commits.has(following):
                self.expect(plan, plan.units[following])
            yield number

    def _finish(self, plan: PlanT, unit: Unit, commits: Commits) -> Finished[PartialT]:
        found = commits.find(unit.number, self.partial_type)
        if found and found.inherited:
            valid = self.revalidate(plan, unit, found)
            found = None if valid is None else found._replace(partial=valid)
        if found and (reused := commits.adopt(unit.number, found)):
            self.context.meter.skip(unit.size)
            commits.log(unit.number, unit.size, reused=True)
            return reused
        partial = self.run_unit(plan, unit, self.rows_of(unit))
        finished = commits.put(unit.number, partial, self.context.take_artifacts())
        commits.log(unit.number, unit.size, reused=False)
        return finished
