"""A cluster that exists only as numbers, on which the real policy schedules jobs."""

from bisect import insort
from collections import defaultdict
from dataclasses import dataclass, field, replace

from muster_service.policy.packing import Placement, gang_of, subtract
from muster_service.policy.running import Pace, Running
from muster_service.store.caps import Allowance
from muster_service.store.queue import Queued

HEADS = 32


@dataclass(eq=False)
class Job:
    queued: Queued
    work_s: float
    """What is left, on one worker."""
    grace_s: float = 0
    submitted_at: float = 0
    placement: Placement | None = None
    stops_at: float | None = None
    starts: list[tuple[float, int]] = field(default_factory=list)
    """The time and the number of workers of each attempt."""
    ended_at: float | None = None


class Simulation:
    """An attempt does nothing for its first `restart_s`, and a stop loses each worker `unit_s` of work."""

    def __init__(self, policy, nodes, caps=(), restart_s=0, unit_s=0, as_seen=lambda job: job):
        self.policy, self.nodes, self.now = policy, nodes, 0
        self.running = {}
        self.subqueues = defaultdict(list)
        self._caps, self._restart_s, self._unit_s, self._as_seen = caps, restart_s, unit_s, as_seen

    def submit(self, job):
        job.submitted_at = self.now
        self._enqueue(job)
        return job

    def advance(self, seconds):
        self.now += seconds
        for job in list(self.running.values()):
            if job.stops_at is None:
                worked_s = min(seconds, self.now - job.starts[-1][0] - self._restart_s)
                job.work_s -= max(worked_s, 0) * len(job.placement.nodes)
                if job.work_s <= 0:
                    self.running.pop(job.queued.id).ended_at = self.now

    def schedule(self, check=lambda *_: None):
        """Decide until nothing more happens at this time. `check` gets each decision, and what it was made from."""
        while True:
            for job in [
                each for each in self.running.values() if each.stops_at is not None and each.stops_at <= self.now
            ]:
                job.work_s += self._unit_s * len(job.placement.nodes)
                job.stops_at = None
                self._enqueue(self.running.pop(job.queued.id))
            waiting = {job.queued.id: job for jobs in self.subqueues.values() for job in jobs[:HEADS]}
            queue, running = [self._as_seen(job.queued) for job in waiting.values()], self._running()
            decision = self.policy.decide(queue, self.nodes, running, {}, self.allowances(), self.now)
            for job_id, placement in decision.cold_starts.items():
                self.running[job_id] = job = waiting[job_id]
                self.subqueues[job.queued.owner, job.queued.shape].remove(job)
                job.placement = placement
                job.starts.append((self.now, len(placement.nodes)))
            for job_id in decision.stops:
                self.running[job_id].stops_at = self.now + self.running[job_id].grace_s
            check(decision, queue, running)
            if all(self.running[job_id].grace_s for job_id in decision.stops):
                return

    def free(self):
        return subtract({node.id: node.total for node in self.nodes}, (job.placement for job in self.running.values()))

    def allowances(self):
        found = {each.owner: Allowance(each) for each in self._caps}
        for job in self.running.values():
            if (allowance := found.get(job.queued.owner)) and (allowance.caps.cpus, allowance.caps.gpus) != (
                None,
                None,
            ):
                found[job.queued.owner] = allowance.taking(job.placement.shape)
        return found

    def _enqueue(self, job):
        own = self.subqueues[job.queued.owner, job.queued.shape]
        insort(own, job, key=lambda each: (-each.queued.priority, each.queued.seq))

    def _running(self):
        return [
            Running(
                self._as_seen(job.queued),
                job.placement,
                job.starts[-1][0],
                job.stops_at is not None,
                Pace(job.work_s / len(job.placement.nodes), self._restart_s + self._unit_s),
            )
            for job in self.running.values()
        ]


def as_released(job):
    """Show a job as the first release's policy saw it: in one queue for all, rigid, and not preemptible."""
    return replace(job, owner="", by_admin=True, preemptible=False, shape=gang_of(job.shape, job.shape.workers))
