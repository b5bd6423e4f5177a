"""What the policy has decided, and where that leaves each waiting job."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic

from muster.wire.jobs import Resources
from muster_service.policy.fair_share import Shares
from muster_service.policy.packing import Amount, Placement
from muster_service.policy.warm_gangs import G

if TYPE_CHECKING:
    from muster_service.store.queue import Queued


@dataclass
class Decision(Generic[G]):
    shares: Shares
    warm_starts: dict[str, G] = field(default_factory=dict)
    cold_starts: dict[str, Placement] = field(default_factory=dict)
    evictions: list[G] = field(default_factory=list)
    stops: dict[str, int] = field(default_factory=dict)
    """The running jobs to requeue, each with the workers that it will get at once. A preempted job gets none."""
    reasons: dict[str, str] = field(default_factory=dict)
    """What each job that does not start waits for."""
    line: list["Queued"] = field(default_factory=list)
    """Those of them that need only their turn and room, and no change of the cluster or of a cap."""
    first_in_line: set[str] = field(default_factory=set)
    """Those that keep their turns for the next decision."""
    unmet: dict[str, Resources] = field(default_factory=dict)
    """The shape of each job that more nodes would help."""
    avoiding: dict[Resources, frozenset[str]] = field(default_factory=dict)
    """The nodes that jobs of each such shape do not take."""

    def full_reasons(self) -> dict[str, str]:
        """Return the reasons with each job's place, were all to start in turn, and with what other owners hold."""
        reasons, ahead, is_exact = dict(self.reasons), self.shares.copy(), True
        used = sum(self.shares.held.values(), Amount())
        for place, job in enumerate(ahead.in_turn(self.line, self.first_in_line), 1):
            held = _portion(used - self.shares.held.get(job.owner, Amount()), self.shares.total, job.shape)
            number = f"number {place:,}{'' if is_exact else ' or later'}"
            reasons[job.id] += f". It is {number} in the queue, and other owners hold {held}"
            ahead.add(job.owner, Amount.per_worker(job.shape) * job.shape.fewest_workers)
            is_exact &= not job.hides_more
        return reasons


def _portion(part: Amount, whole: Amount, shape: Resources) -> str:
    text = (
        f"{part.gpus} of the {whole.gpus} GPUs"
        if shape.gpus_per_worker
        else f"{part.cpus:g} of the {whole.cpus:g} CPUs"
    )
    return text + f" and {part.memory_gb:.0f} of the {whole.memory_gb:.0f} GB" * bool(shape.memory_gb_per_worker)
