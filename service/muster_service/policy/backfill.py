"""Backfill: later jobs may start ahead of one that does not fit, but only for a limited time."""

import math
from collections.abc import Iterable, Mapping, Sequence

from muster.wire.jobs import Resources
from muster_service.policy.packing import Amount, Node, Placement, gang_of, pack


class BackfillWindows:
    """A window for each blocked job, which opens when a later job first starts ahead of it."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._opened_at: dict[str, float] = {}

    def keep_only(self, job_ids: Iterable[str]) -> None:
        self._opened_at = {job_id: self._opened_at[job_id] for job_id in job_ids if job_id in self._opened_at}

    def open(self, job_ids: Iterable[str], now: float) -> None:
        """Open the windows of these jobs, unless they have been opened before."""
        for job_id in job_ids:
            self._opened_at.setdefault(job_id, now)

    def has_closed(self, job_id: str, now: float) -> bool:
        return now - self._opened_at.get(job_id, math.inf) >= self._window_s


def reservation(
    shape: Resources, workers: int, nodes: Sequence[Node], free: Mapping[str, Amount], capacity: Mapping[str, Amount]
) -> Placement:
    """Return the room to reserve for a blocked job that needs `workers` of its workers on these nodes.

    If that much is not free yet, room is reserved on every suitable node, since nobody knows which will empty first.
    """
    if enough := pack(gang_of(shape, workers), nodes, free):
        return enough
    need = Amount.per_worker(shape)
    counts = {node.id: min(capacity[node.id].holds(need), shape.workers) for node in nodes if node.suits(shape)}
    return Placement(shape, tuple(node for node, count in counts.items() for _ in range(count)))
