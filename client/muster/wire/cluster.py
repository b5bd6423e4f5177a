"""The cluster, as `GET /v1/cluster` reports it."""

from muster.wire.base import Reply
from muster.wire.jobs import Resources


class Capacity(Reply):
    cpus: float
    gpus: float
    memory_gb: float


class Avoidance(Reply):
    """Why a node gets only the jobs that the other nodes cannot hold, and for how much longer."""

    reason: str
    remaining_s: float


class NodeInfo(Reply):
    id: str
    address: str
    accelerator_types: list[str]
    total: Capacity
    used: Capacity
    free: Capacity
    avoided: Avoidance | None = None


class WarmGang(Reply):
    resources: Resources
    idle_s: float


class OwnerShare(Reply):
    owner: str
    weight: float
    used: Capacity
    queued_jobs: int


class WaitingJob(Reply):
    id: str
    name: str | None
    owner: str
    resources: Resources
    waiting_reason: str | None


class ClusterInfo(Reply):
    nodes: list[NodeInfo]
    total: Capacity
    used: Capacity
    """Held by jobs. What warm gangs hold counts as free, since any job may take it."""
    free: Capacity
    queue_length: int
    active_jobs: int
    """Starting or running."""
    warm_gangs: list[WarmGang]
    outages: list[str] = []
    """What jobs wait for at present: the store, or a database that takes no writes."""
    owners: list[OwnerShare] = []
    """Those with running or queued jobs. Only an admin sees other owners."""
    waiting: list[WaitingJob] = []
    """The first of those owners' jobs that wait for room or for their turn, by priority and then age."""

    def of_others(self) -> tuple[Capacity, int]:
        """Return what is held, and how many jobs are queued, by all that `owners` does not list."""
        left = {name: whole - sum(getattr(each.used, name) for each in self.owners) for name, whole in self.used}
        queued = self.queue_length - sum(each.queued_jobs for each in self.owners)
        return Capacity(**{name: max(round(amount, 3), 0) for name, amount in left.items()}), queued
