"""The room on the nodes during one decision: what is free, what is promised, and what is reserved."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from muster_service.policy.packing import Amount, Node, Placement, add, subtract
from muster_service.policy.running import Running

if TYPE_CHECKING:
    from muster_service.store.queue import Queued


class Promise(NamedTuple):
    """Room that running jobs were stopped for. Only its job may take it."""

    job: "Queued"
    placement: Placement
    awaits: frozenset[str]
    """The jobs that may still hold some of it."""
    awaited_at: float
    """When one of them last did."""


class Room:
    def __init__(self, nodes: Sequence[Node], running: Sequence[Running], promises: dict[str, Promise]) -> None:
        self.capacity = {node.id: node.total - node.external for node in nodes}
        self.promises = promises
        self.stopping = {each.job.id for each in running if each.is_stopping}
        staying = subtract(self.capacity, (each.placement for each in running if not each.is_stopping))
        self.free = subtract(staying, (each.placement for each in running if each.is_stopping))
        """Warm gangs count as free, since any job may evict them."""
        self.soon = subtract(staying, (each.placement for each in promises.values()))
        """What will be free once the stopping jobs are gone and the promises are kept."""
        self.reservations: list[tuple[Queued, Placement]] = []
        self._open: dict[str, Amount] | None = None

    def open(self) -> dict[str, Amount]:
        """Return what the next job in turn may take."""
        if self._open is None:
            unpromised = self.free
            if self.promises:
                unpromised = {node: amount.at_most(self.soon[node]) for node, amount in self.free.items()}
            self._open = subtract(unpromised, (placement for _, placement in self.reservations))
        return self._open

    def for_preempting(self, is_higher: Callable[["Queued"], bool]) -> dict[str, Amount]:
        """Return the room to which a job may add its victims'.

        A job ahead keeps the free room that it has reserved. One of higher priority has first call on the victims' too,
        so what it still lacks stays as a debt.
        """
        unreserved = subtract(self.soon, (placement for job, placement in self.reservations if not is_higher(job)))
        without_debt = {node: amount.at_least(self.soon[node].at_most(Amount())) for node, amount in unreserved.items()}
        return subtract(without_debt, (placement for job, placement in self.reservations if is_higher(job)))

    def first_holder(self) -> "Queued":
        return self.reservations[0][0] if self.reservations else next(iter(self.promises.values())).job

    def take(self, placement: Placement) -> None:
        self.free, self.soon, self._open = subtract(self.free, [placement]), subtract(self.soon, [placement]), None

    def reserve(self, job: "Queued", placement: Placement) -> None:
        self.reservations.append((job, placement))
        self._open = self._open and subtract(self._open, [placement])

    def stop(self, running: Running) -> None:
        self.stopping.add(running.job.id)
        self.soon, self._open = add(self.soon, running.placement), None

    def promise(self, job: "Queued", placement: Placement, now: float) -> None:
        self.promises[job.id] = Promise(job, placement, frozenset(self.stopping), now)
        self.soon, self._open = subtract(self.soon, [placement]), None

    def withdraw(self, job_id: str) -> None:
        self.soon, self._open = add(self.soon, self.promises.pop(job_id).placement), None
