"""Goes through the queue, and decides which jobs start, which stop for them, which grow, and why the others wait."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple

from muster.wire.jobs import Resources
from muster_service.policy.backfill import BackfillWindows, reservation
from muster_service.policy.decision import Decision
from muster_service.policy.fair_share import RecentUse, Shares
from muster_service.policy.growth import Growth
from muster_service.policy.node_health import NodeHealth
from muster_service.policy.packing import (
    Amount,
    Node,
    Placement,
    add,
    gang_of,
    most_workers,
    place,
    subtract,
    why_unschedulable,
    workers_fitting,
)
from muster_service.policy.preemption import Preemption
from muster_service.policy.room import Promise, Room
from muster_service.policy.running import Running
from muster_service.policy.warm_gangs import G, WarmGangs

if TYPE_CHECKING:
    from muster_service.store.caps import Allowance
    from muster_service.store.queue import Queued

_SHORTEST_PATIENCE_S = 10
_PROMISED = "waiting for the jobs that hold its room to stop"


class Policy:
    """Starts jobs in turn (`fair_share.py`), with backfill and preemption.

    Later jobs may start ahead of one that does not fit, for `backfill_s` after the first of them does. From then on,
    the room that it needs is reserved for it as it comes free. It may also take the room of jobs that it outranks,
    once they have run for `preempt_after_s`.

    An avoided node gets only the jobs that the cluster could never hold without it. A job that has failed on a node
    goes elsewhere if there is room.
    """

    def __init__(self, backfill_s: float, nodes_at_most: Sequence[Node] = (), preempt_after_s: float = 30) -> None:
        self.nodes_at_most = nodes_at_most
        self.preempt_after_s = preempt_after_s
        self.windows = BackfillWindows(backfill_s)
        self.health = NodeHealth()
        self.recent_use = RecentUse()
        self.growth = Growth(preempt_after_s)
        self.promises: dict[str, Promise] = {}
        self.first_in_line: set[str] = set()
        """Otherwise the owners whose jobs end to make room for these would come first again, and take it back."""

    def decide(
        self,
        queue: Sequence["Queued"],
        nodes: Sequence[Node],
        running: Sequence[Running],
        warm: Mapping[G, Placement],
        allowances: Mapping[str, "Allowance"],
        now: float,
    ) -> Decision[G]:
        """Return what to start, stop and evict. `warm` has the longest idle first."""
        known = {job.id for job in queue} | {each.job.id for each in running}
        self.windows.keep_only(job.id for job in queue)
        self.growth.keep_only(known)
        self.promises = {job_id: promise for job_id, promise in self.promises.items() if job_id in known}
        return _Pass(self, nodes, running, WarmGangs(warm), allowances, now).decide(queue)


class _Obstacle(NamedTuple):
    reason: str
    workers_to_reserve: int = 0
    """How many of the job's workers need the present nodes. Their room is reserved once backfill ends."""
    holder: "Queued | None" = None
    """The job for which the room is held, if there is room."""


class _Pass(Generic[G]):
    """One decision."""

    def __init__(
        self,
        policy: Policy,
        nodes: Sequence[Node],
        running: Sequence[Running],
        idle: WarmGangs[G],
        allowances: Mapping[str, "Allowance"],
        now: float,
    ) -> None:
        self._policy, self._nodes, self._running, self._idle, self._now = policy, nodes, running, idle, now
        self._room = Room(nodes, running, policy.promises)
        self._allowed = dict(allowances)
        self._avoided, self._suspects = policy.health.avoided(now), policy.health.suspects(now)
        caps = {owner: allowance.caps for owner, allowance in allowances.items()}
        self._shares = Shares(sum(self._room.capacity.values(), Amount()), caps, policy.recent_use)
        self._decision = Decision[G](self._shares, evictions=idle.evictions)
        self._blocked: list[str] = []
        self._started: list[tuple[str, Placement]] = []
        # With these, a long queue of one shape costs no more than one job.
        self._obstacles: dict[Resources, _Obstacle] = {}
        self._reserved: set[Resources] = set()
        self._preemption = Preemption(running, self._room, self._shares, now - policy.preempt_after_s)
        self._first_in_line: dict[tuple[bool, str | None], str | None] = {}

    def decide(self, queue: Sequence["Queued"]) -> Decision[G]:
        policy, shares = self._policy, self._shares
        for each in (each for each in self._running if not each.is_stopping):
            shares.add(each.job.owner, each.placement.total)
        policy.recent_use.advance(self._now, {owner: shares.dominant(owner) for owner in shares.held})
        for promise in self._room.promises.values():
            shares.add(promise.job.owner, promise.placement.total)
        waiting = [job for job in queue if job.id not in self._room.promises or not self._keep_promise(job)]
        for promise in self._room.promises.values():
            self._count_against_caps(promise.job, len(promise.placement.nodes))
        growing = {
            each.job.id: each for each in self._running if policy.growth.pays(each, each.job.shape.workers, self._now)
        }
        for job in shares.in_turn([*waiting, *(each.job for each in growing.values())], policy.first_in_line):
            if job.id in growing:
                self._grow(growing[job.id])
            elif job.id in self._room.promises:
                self._await_promise(job)
            else:
                self._admit(job)
        for owner, placement in self._started:
            policy.recent_use.count_start(owner, placement.total.dominant_share(shares.total))
        policy.first_in_line = self._decision.first_in_line = set(filter(None, self._first_in_line.values()))
        return self._decision

    def _admit(self, job: "Queued") -> None:
        least, allowance = gang_of(job.shape, job.shape.fewest_workers), self._allowed.get(job.owner)
        cap = allowance and allowance.exceeded_cap(least)
        if allowance and cap and (lowered := allowance.unused().exceeded_cap(least)):
            self._decision.reasons[job.id] = f"{job.shape} is more than {lowered}; waiting for it to be raised"
        elif not cap and least not in self._obstacles and self._start(job, self._room.open()):
            self._policy.windows.open(self._blocked, self._now)
        elif self._preempt_for(job):
            self._wait(job, _PROMISED)
        elif cap:
            self._count_against_caps(job, least.workers)  # so that the owner's later jobs cannot starve it
            self._wait(job, f"waiting for earlier jobs to free room under {cap}")
        else:
            self._block(job, least)

    def _block(self, job: "Queued", least: Resources) -> None:
        usable, room = self._usable(least), self._room
        if least not in self._obstacles:
            self._obstacles[least] = self._obstacle(least, usable)
        reason, workers, holder = self._obstacles[least]
        if holder:
            own = "another job" if job.is_shared else f"job {holder.id}"
            self._wait(job, reason.format(own if holder.owner == job.owner else "another owner's job"))
            return
        if will_preempt := self._preemption.works_later(job):
            reason = (
                f"waiting to preempt jobs of lower priority, once they have run for {self._policy.preempt_after_s:g} s"
            )
        if avoided_count := len(self._nodes) - len(usable):
            self._decision.avoiding[least] = frozenset(self._avoided)
            reason += f"; {avoided_count} failing node(s) are avoided"
        self._decision.reasons[job.id], self._decision.unmet[job.id] = reason, least
        if workers:
            self._decision.line.append(job)
            self._blocked.append(job.id)
            if least not in self._reserved and (will_preempt or self._policy.windows.has_closed(job.id, self._now)):
                self._reserve(job, least, reservation(least, workers, usable, room.free, room.capacity))

    def _reserve(self, job: "Queued", least: Resources, placement: Placement) -> None:
        """The first job to reserve each kind of room keeps its turn, unless its owner has just used that."""
        self._reserved.add(least)
        self._room.reserve(job, placement)
        has_had_its_turn = any(owner == job.owner for owner, _ in self._started)
        kind = least.gpus_per_worker > 0, least.accelerator_type
        self._first_in_line.setdefault(kind, None if has_had_its_turn else job.id)

    def _obstacle(self, shape: Resources, nodes: Sequence[Node]) -> _Obstacle:
        """Return why this shape cannot start, and evict the warm gangs that keep the autoscaler from helping."""
        capacity, free, at_most = self._room.capacity, self._room.free, self._policy.nodes_at_most
        if workers_fitting(shape, nodes, free) >= shape.workers:
            return _Obstacle(
                "the free room is held for {}, which is ahead in the queue", holder=self._room.first_holder()
            )
        if workers_fitting(shape, nodes, capacity) >= shape.workers:
            return _Obstacle(f"waiting for running jobs to free room for {shape}", shape.workers)
        reason = why_unschedulable(shape, nodes, at_most)
        if reason is None:
            return _Obstacle(f"waiting for other work on the Ray cluster to free room for {shape}")
        # The autoscaler adds no node unless the whole gang then fits, in the new nodes and in what is free.
        needed_here = shape.workers - most_workers(shape, at_most) + most_workers(shape, nodes)
        self._idle.clear_for(shape, needed_here, nodes, free, capacity)
        return _Obstacle(reason, needed_here if 0 < needed_here <= workers_fitting(shape, nodes, capacity) else 0)

    def _start(self, job: "Queued", room: Mapping[str, Amount]) -> bool:
        """Start the job on as many workers as `room` and its owner's caps allow, if those are enough."""
        nodes = self._usable(job.shape)
        workers = min(workers_fitting(job.shape, nodes, room), self._most_allowed(job))
        if workers < job.shape.fewest_workers:
            return False
        others = [node for node in nodes if node.id not in self._suspects[job.id]] if job.id in self._suspects else []
        if workers_fitting(job.shape, others, room) >= workers:
            nodes = others
        shape, room = gang_of(job.shape, workers), {node.id: room[node.id] for node in nodes}
        if reused := self._idle.reuse(shape, room):
            self._decision.warm_starts[job.id], placement = reused
        else:
            placement = self._decision.cold_starts[job.id] = self._idle.place_new(shape, nodes, room, self._room.free)
        self._room.take(placement)
        self._shares.add(job.owner, placement.total)
        self._count_against_caps(job, workers)
        self._started.append((job.owner, placement))
        return True

    def _keep_promise(self, job: "Queued") -> bool:
        """Start the job in the room that it was promised, if that is free."""
        promise, free = self._room.promises[job.id], self._room.free
        is_awaiting = not promise.awaits.isdisjoint(self._room.stopping)
        if is_awaiting:
            self._room.promises[job.id] = promise = promise._replace(awaited_at=self._now)
        own = {node: promise.placement.by_node.get(node, Amount()).at_most(amount) for node, amount in free.items()}
        has_started = (promise.placement.fits(free) or not is_awaiting) and self._start(job, own)
        # If other work on Ray has got the room, the job must not at once stop more victims for it.
        if has_started or self._now - promise.awaited_at >= max(self._policy.preempt_after_s, _SHORTEST_PATIENCE_S):
            self._withdraw_promise(job)
        return has_started

    def _await_promise(self, job: "Queued") -> None:
        """Let the job take other room that has come free, since a victim's grace period may be long."""
        workers = len(self._room.promises[job.id].placement.nodes)
        self._count_against_caps(job, -workers)
        if self._start(job, self._room.open()):
            self._withdraw_promise(job)
        else:
            self._count_against_caps(job, workers)
            self._wait(job, _PROMISED)

    def _withdraw_promise(self, job: "Queued") -> None:
        self._shares.add(job.owner, self._room.promises[job.id].placement.total * -1)
        self._room.withdraw(job.id)

    def _preempt_for(self, job: "Queued") -> bool:
        """Stop the jobs whose room this one needs, if it may, and promise it that room."""
        if not (plan := self._preemption.plan(job, self._usable(job.shape), self._allowed.get(job.owner))):
            return False
        for victim, kept in plan.victims.items():
            self._stop(victim, Placement(gang_of(victim.job.shape, len(kept)), kept))
        self._promise(job, plan.placement)
        return True

    def _grow(self, running: Running) -> None:
        """Restart the job on more workers, with room that no job ahead of it waits for."""
        job, room = running.job, self._room
        if job.id in room.stopping:
            return
        wanted = [
            reservation(shape, obstacle.workers_to_reserve, self._usable(shape), room.free, room.capacity)
            for shape, obstacle in self._obstacles.items()
            if obstacle.workers_to_reserve and shape not in self._reserved
        ]
        spare = {node: amount.at_least(Amount()) for node, amount in subtract(room.open(), wanted).items()}
        nodes, after = self._usable(job.shape), add(spare, running.placement)
        most = min(running.workers + self._most_allowed(job), job.shape.workers)
        workers = min(workers_fitting(job.shape, nodes, after), most)
        if self._policy.growth.pays(running, workers, self._now):
            self._policy.growth.record(job.id)
            self._stop(running, place(gang_of(job.shape, workers), nodes, after))
            return
        addable = most_workers(job.shape, self._policy.nodes_at_most) - most_workers(job.shape, self._nodes)
        more = min(most - running.workers, addable)
        if more > workers_fitting(job.shape, nodes, room.free) and self._policy.growth.pays(
            running, running.workers + more, self._now
        ):
            self._decision.unmet[job.id] = gang_of(job.shape, more)

    def _stop(self, running: Running, next_placement: Placement) -> None:
        self._decision.stops[running.job.id] = len(next_placement.nodes)
        self._room.stop(running)
        self._shares.add(running.job.owner, running.placement.total * -1)
        if next_placement.nodes:
            self._promise(running.job, next_placement)

    def _promise(self, job: "Queued", placement: Placement) -> None:
        self._room.promise(job, placement, self._now)
        self._shares.add(job.owner, placement.total)
        self._count_against_caps(job, len(placement.nodes))

    def _wait(self, job: "Queued", reason: str) -> None:
        self._decision.reasons[job.id] = reason
        self._decision.line.append(job)

    def _most_allowed(self, job: "Queued") -> int:
        return self._allowed[job.owner].most_workers(job.shape) if job.owner in self._allowed else job.shape.workers

    def _count_against_caps(self, job: "Queued", workers: int) -> None:
        if job.owner in self._allowed:
            self._allowed[job.owner] = self._allowed[job.owner].taking(job.shape, workers)

    def _usable(self, shape: Resources) -> Sequence[Node]:
        nodes = self._nodes
        if not self._avoided:
            return nodes
        largest = max(most_workers(shape, nodes), most_workers(shape, self._policy.nodes_at_most))
        lost = most_workers(shape, [node for node in nodes if node.id in self._avoided])
        sound = [node for node in nodes if node.id not in self._avoided]
        return sound if largest - lost >= shape.fewest_workers else nodes
