"""Chooses the running jobs that give up room for a more urgent one.

As Kueue does, it takes them in order until the job fits, and then spares, in reverse, each that is not needed.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from muster_service.policy.fair_share import Shares
from muster_service.policy.packing import Amount, Node, Placement, gang_of, place, workers_fitting
from muster_service.policy.room import Room
from muster_service.policy.running import Running

if TYPE_CHECKING:
    from muster_service.store.caps import Allowance
    from muster_service.store.queue import Queued


class Plan(NamedTuple):
    victims: dict[Running, tuple[str, ...]]
    """Each with the nodes of the workers that it keeps, which are none unless it only shrinks."""
    placement: Placement
    """Of the job that they make room for."""


class Preemption:
    """The search for victims during one decision."""

    def __init__(self, running: Sequence[Running], room: Room, shares: Shares, started_by: float) -> None:
        """A job that has started after `started_by` is safe for now."""
        self._running, self._room, self._shares, self._started_by = running, room, shares, started_by
        self._works_later: dict[tuple[object, ...], bool] = {}
        """For each case that has no plan now, so that a long queue of equal jobs costs no more than one."""

    def plan(self, job: "Queued", nodes: Sequence[Node], allowance: "Allowance | None") -> Plan | None:
        """Return how the job comes to fit on these nodes and within its owner's caps, or None if it would not."""
        if _case_of(job) in self._works_later:
            return None
        outranked = self._outranked_by(job)
        ripe = [each for each in outranked if each.started_at <= self._started_by]
        if ripe and (plan := self._best_plan(job, ripe, nodes, allowance)):
            return plan
        has_young = len(ripe) < len(outranked)
        self._works_later[_case_of(job)] = has_young and self._best_plan(job, outranked, nodes, allowance) is not None
        return None

    def works_later(self, job: "Queued") -> bool:
        """Return whether a job that got no plan will get one, once its victims have run for long enough."""
        return self._works_later[_case_of(job)]

    def _outranked_by(self, job: "Queued") -> list[Running]:
        if not any(self._shares.outranks(job, other) for other in self._one_of_each_priority):
            return []
        return [
            each
            for each in self._running
            if each.job.preemptible and each.job.id not in self._room.stopping and self._shares.outranks(job, each.job)
        ]

    @cached_property
    def _one_of_each_priority(self) -> list["Queued"]:
        preemptible = (each.job for each in self._running if each.job.preemptible)
        return list({(job.owner, job.priority, job.by_admin): job for job in preemptible}.values())

    def _best_plan(
        self, job: "Queued", candidates: Sequence[Running], nodes: Sequence[Node], allowance: "Allowance | None"
    ) -> Plan | None:
        """Go by the lowest priority, and there by the newest. If going by the largest stops fewer jobs, do that."""
        shares = self._shares
        room = self._room.for_preempting(lambda holder: shares.outranks(holder, job))
        for each in self._running:
            if allowance and each.job.owner == job.owner and each.job.id in self._room.stopping:
                allowance = allowance.taking(each.job.shape, -each.workers)

        def level(cut: _Cut) -> tuple[int, int, bool]:
            other = cut.victim.job
            priority = shares.priority(other)
            return priority, other.priority if other.owner == job.owner else priority, cut.is_fatal

        newest = sorted((cut for each in candidates for cut in _cuts(each)), key=lambda cut: -cut.victim.started_at)
        plan = _take(sorted(newest, key=level), _Gain(job, nodes, room, allowance))
        if plan is None or len(plan.victims) < 2:
            return plan
        largest = sorted(newest, key=lambda cut: -cut.victim.placement.total.dominant_share(shares.total))
        other = _take(sorted(largest, key=level), _Gain(job, nodes, room, allowance))
        return other if other and _harm(other) < _harm(plan) else plan


class _Cut(NamedTuple):
    """Some workers of a running job: one that it can do without, or all that it needs."""

    victim: Running
    nodes: tuple[str, ...]
    is_fatal: bool


class _Gain:
    """What a job would have after some cuts."""

    def __init__(
        self, job: "Queued", nodes: Sequence[Node], room: Mapping[str, Amount], allowance: "Allowance | None"
    ) -> None:
        self._job, self._nodes, self._room, self._allowance = job, nodes, dict(room), allowance
        self._need = Amount.per_worker(job.shape)
        self._suitable = {node.id for node in nodes if node.suits(job.shape)}
        self._workers = workers_fitting(job.shape, nodes, room)

    @property
    def is_enough(self) -> bool:
        shape, allowance = self._job.shape, self._allowance
        return self._workers >= shape.fewest_workers and not (allowance and allowance.exceeded_cap(shape))

    def count(self, cut: _Cut, sign: int) -> None:
        shape = cut.victim.job.shape
        freed = Amount.per_worker(shape) * sign
        for node in (each for each in cut.nodes if each in self._suitable):
            self._workers -= self._room[node].holds(self._need)
            self._room[node] += freed
            self._workers += self._room[node].holds(self._need)
        if self._allowance and cut.victim.job.owner == self._job.owner:
            self._allowance = self._allowance.taking(shape, -sign * len(cut.nodes))

    def placement(self) -> Placement:
        shape = self._job.shape
        workers = min(self._workers, self._allowance.most_workers(shape) if self._allowance else shape.workers)
        return place(gang_of(shape, workers), self._nodes, self._room)


def _take(cuts: Sequence[_Cut], gain: _Gain) -> Plan | None:
    taken = []
    for cut in cuts:
        if gain.is_enough:
            break
        gain.count(cut, 1)
        taken.append(cut)
    if not gain.is_enough:
        return None
    lost: dict[Running, list[_Cut]] = {}
    for cut in reversed(taken):
        if not any(each.is_fatal for each in lost.get(cut.victim, ())):
            gain.count(cut, -1)
            if gain.is_enough:
                continue
            gain.count(cut, 1)
        lost.setdefault(cut.victim, []).append(cut)
    return Plan({victim: _kept(victim, own) for victim, own in lost.items()}, gain.placement())


def _cuts(victim: Running) -> list[_Cut]:
    nodes, fewest = victim.placement.nodes, victim.job.shape.fewest_workers
    return [*(_Cut(victim, (node,), False) for node in reversed(nodes[fewest:])), _Cut(victim, nodes[:fewest], True)]


def _kept(victim: Running, cuts: Sequence[_Cut]) -> tuple[str, ...]:
    return tuple((Counter(victim.placement.nodes) - Counter(node for cut in cuts for node in cut.nodes)).elements())


def _harm(plan: Plan) -> tuple[int, int]:
    return sum(not kept for kept in plan.victims.values()), len(plan.victims)


def _case_of(job: "Queued") -> tuple[object, ...]:
    """Return all of a job that decides whom it can preempt."""
    return job.shape, job.owner, job.priority, job.by_admin
