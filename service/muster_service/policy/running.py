"""A running job, as the policy sees it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from muster_service.policy.packing import Placement

if TYPE_CHECKING:
    from muster_service.store.queue import Queued


class Pace(NamedTuple):
    remaining_s: float
    """On its present gang."""
    restart_s: float
    """How long a new attempt would take to get back to work."""
    unsaved_s: float = 0
    """The work that a program has done since its last checkpoint."""


@dataclass(frozen=True, eq=False)
class Running:
    job: "Queued"
    placement: Placement
    started_at: float
    """Of its attempt."""
    is_stopping: bool = False
    pace: Pace | None = None
    """It is known only of a job that could grow, once that has done some work."""

    @property
    def workers(self) -> int:
        return len(self.placement.nodes)
