"""Chooses the running jobs that give up room for a more urgent one, as Kueue does.

It takes them in order until the job fits, and then spares, in reverse, each that turns out not to be needed.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from muster_service.policy.fair_share import Shares
from muster_service.policy.packing import Amount, Node, Placement, gang_of, place, workers_fitting
from muster_service.policy.running import Running

if TYPE_CHECKING:
    from muster_service.store.caps import Allowance
    from muster_service.store.queue import Queued


class Plan(NamedTuple):
    victims: dict[Running, tuple[str, ...]]
    """Each with the nodes of the workers that it keeps, which are none unless it only shrinks."""
    placement: Placement
    """Of the job that they make room for."""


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
        self.room = dict(room)
        self._job = job
        self._need = Amount.per_worker(job.shape)
        self._suitable = {node.id for node in nodes if node.suits(job.shape)}
        self._workers = workers_fitting(job.shape, nodes, room)
        self._allowance = allowance

    @property
    def is_enough(self) -> bool:
        shape, allowance = self._job.shape, self._allowance
        return self._workers >= shape.fewest_workers and not (allowance and allowance.exceeded_cap(shape))

    @property
    def workers(self) -> int:
        shape = self._job.shape
        return min(self._workers, self._allowance.most_workers(shape) if self._allowance else shape.workers)

    def count(self, cut: _Cut, sign: int) -> None:
        shape = cut.victim.job.shape
        freed = Amount.per_worker(shape) * sign
        for node in (each for each in cut.nodes if each in self._suitable):
            self._workers -= self.room[node].holds(self._need)
            self.room[node] += freed
            self._workers += self.room[node].holds(self._need)
        if self._allowance and cut.victim.job.owner == self._job.owner:
            self._allowance = self._allowance.taking(shape, -sign * len(cut.nodes))


def plan(
    job: "Queued",
    candidates: Sequence[Running],
    nodes: Sequence[Node],
    room: Mapping[str, Amount],
    allowance: "Allowance | None",
    shares: Shares,
) -> Plan | None:
    """Return how the job comes to fit on these nodes and within its owner's caps, or None if it would not."""

    def order(cut: _Cut) -> tuple[int, int, bool, float]:
        other = cut.victim.job
        priority = shares.priority(other)
        return priority, other.priority if other.owner == job.owner else priority, cut.is_fatal, -cut.victim.started_at

    gain, taken = _Gain(job, nodes, room, allowance), list[_Cut]()
    for cut in sorted((cut for each in candidates for cut in _cuts(each)), key=order):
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
    placement = place(gang_of(job.shape, gain.workers), nodes, gain.room)
    return Plan({victim: _kept(victim, cuts) for victim, cuts in lost.items()}, placement)


def _cuts(victim: Running) -> list[_Cut]:
    nodes, fewest = victim.placement.nodes, victim.job.shape.fewest_workers
    return [*(_Cut(victim, (node,), False) for node in reversed(nodes[fewest:])), _Cut(victim, nodes[:fewest], True)]


def _kept(victim: Running, cuts: Sequence[_Cut]) -> tuple[str, ...]:
    return tuple((Counter(victim.placement.nodes) - Counter(node for cut in cuts for node in cut.nodes)).elements())
