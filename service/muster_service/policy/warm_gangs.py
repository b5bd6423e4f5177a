"""Chooses the warm gang that a job reuses, and those that are evicted to make room."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

from muster.wire.jobs import Resources
from muster_service.policy.packing import Amount, Node, Placement, pack, place, subtract, workers_fitting

G = TypeVar("G", bound=Hashable)
"""The type by which the caller identifies a warm gang."""


class WarmGangs(Generic[G]):
    """The warm gangs during one decision. Each is reused or evicted at most once."""

    def __init__(self, warm: Mapping[G, Placement]) -> None:
        """`warm` has the gang that has been idle longest first."""
        self._idle = dict(warm)
        self.evictions: list[G] = []

    def reuse(self, shape: Resources, room: Mapping[str, Amount]) -> tuple[G, Placement] | None:
        """Take a gang of this shape that lies within `room`, and return it with its placement."""
        for gang in reversed(self._idle):  # the most recently used is the likeliest to hold the job's model
            if self._idle[gang].shape == shape and self._idle[gang].fits(room):
                return gang, self._idle.pop(gang)
        return None

    def place_new(
        self, shape: Resources, nodes: Sequence[Node], room: Mapping[str, Amount], free: Mapping[str, Amount]
    ) -> Placement:
        """Place a new gang within `room`, where it must fit, and evict the warm gangs that `free` cannot hold too."""
        placement = place(shape, nodes, room)
        beside_idle = pack(shape, nodes, subtract(room, self._idle.values()))
        if beside_idle and len(set(beside_idle.nodes)) <= len(set(placement.nodes)):
            placement = beside_idle
        # Keep each warm gang that leaves the job enough room, starting with the most recently used.
        kept: list[Placement] = []
        for gang in list(reversed(self._idle)):
            if placement.fits(subtract(free, [*kept, self._idle[gang]])):
                kept.append(self._idle[gang])
            else:
                self._evict(gang)
        return placement

    def clear_for(
        self,
        shape: Resources,
        workers: int,
        nodes: Sequence[Node],
        free: Mapping[str, Amount],
        capacity: Mapping[str, Amount],
    ) -> None:
        """Evict the warm gangs on all suitable nodes, if only they keep `workers` workers of this shape out."""
        beside_idle = workers_fitting(shape, nodes, subtract(free, self._idle.values()))
        if beside_idle < workers <= workers_fitting(shape, nodes, free):
            suitable = {node.id for node in nodes if workers_fitting(shape, [node], capacity)}
            for gang, placement in list(self._idle.items()):
                if not suitable.isdisjoint(placement.nodes):
                    self._evict(gang)

    def _evict(self, gang: G) -> None:
        self.evictions.append(gang)
        del self._idle[gang]
