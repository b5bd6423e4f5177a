"""The scheduler's loop, which asks the policy for a decision and carries it out."""

import asyncio
import logging
import os
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress

import ray
import sqlalchemy as sa

from muster.wire.cluster import WarmGang
from muster.wire.jobs import Resources
from muster_service.controllers import indexing, mlflow, retention, webhooks
from muster_service.controllers.base import ControllerContext
from muster_service.controllers.runner import Controllers
from muster_service.gangs import cluster
from muster_service.gangs.clock import Clock
from muster_service.gangs.gang import Gang
from muster_service.gangs.monitor import Monitor
from muster_service.gangs.node_actors import NodeActors
from muster_service.gangs.pool import WarmPool
from muster_service.gangs.store_outages import StoreProbe
from muster_service.policy.admission import Policy
from muster_service.policy.decision import Decision
from muster_service.policy.packing import Placement, nodes_at_most
from muster_service.scheduler import finalize
from muster_service.scheduler.attempt import AttemptContext
from muster_service.scheduler.cluster_snapshot import ClusterSnapshot, Occupancy
from muster_service.scheduler.launch import Launch
from muster_service.scheduler.leases import Leases
from muster_service.scheduler.membership import Membership
from muster_service.scheduler.service_log import open_log
from muster_service.settings import Deployment
from muster_service.store import attempts, caps, controlled, queue
from muster_service.store.attempts import Interruption
from muster_service.store.counters import Cause
from muster_service.store.database import Database, DatabaseUnavailable
from muster_workers.base import logs, outages
from muster_workers.base.memory import trim_heap
from muster_workers.base.messages import RankSettings

_log = logging.getLogger(__name__)

_POLL_S = 0.25  # polling is only a fallback, since the API and ending jobs wake the loop
_MAINTENANCE_S = 1  # this is also the polling interval while no job waits
_JOBS_PER_SUBQUEUE = 32
_FULL_SCAN_S = 5
_PLACES_S = 2  # Each start moves every job up, and rewriting all their reasons each time would cost too much.
_HAND_BACK_TIMEOUT_S = 15
_TRIM_HEAP_S = 10


class Scheduler:
    """The scheduler's asynchronous Ray actor. All lasting state is in the database, so the actor may be killed."""

    def __init__(self, deployment: Deployment) -> None:
        self._name = deployment.cluster_name
        self._settings = settings = deployment.settings
        environment = deployment.environment | {outages.LIMIT_VARIABLE: str(settings.outage_s)}
        os.environ.update(environment)
        open_log(settings)
        rank_settings = RankSettings(
            environment=environment,
            model_cache_bytes=int(settings.loaded_models_gb * 1e9),
            log_format=settings.log_format,
            scheduler_id=uuid.uuid4().hex,
            node_cache=settings.node_cache,
            node_cache_bytes=int(settings.node_cache_gb * 1e9),
        )
        self._node_actors = NodeActors(rank_settings, settings.warm_idle_s)
        self._database = Database(settings.database.get_secret_value())
        self._membership = Membership(deployment, self._database)
        at_most = nodes_at_most(settings.node_groups)
        self._policy = Policy(settings.overtake_s, at_most, settings.preempt_after_s)
        self._snapshot = ClusterSnapshot()
        self._pool = WarmPool(settings.warm_idle_s)
        self._running: dict[str, Launch] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._maintenance_due = self._full_scan_due = self._places_due = 0.0
        self._woken = asyncio.Event()
        self._endings = 0
        self._ending_event = asyncio.Event()
        self._finalize_due = asyncio.Event()
        self._controllers = Controllers(
            ControllerContext(self._database, settings, lambda: at_most or self._snapshot.nodes, self._announce)
        )
        loops = (
            self._loop(),
            finalize.keep_finalizing(self._database, settings.store, self._finalize_due),
            retention.keep_cleaning(self._database, settings),
            indexing.keep_indexing(self._database),
            webhooks.keep_delivering(self._database, settings),
            mlflow.keep_exporting(self._database, settings),
            retention.keep_compacting(self._database),
            _keep_trimming_heap(),
        )
        self._loops = list(map(asyncio.create_task, loops))
        self._has_work = False
        self._trusts_leases_from = 0.0
        clock, leases = Clock(), Leases(self._database, settings)
        self._store = StoreProbe(settings.store, clock, settings.outage_s)
        monitor = Monitor(self._node_actors, clock, settings.heartbeat_s / 2)
        self._attempt_context = AttemptContext(
            self._database, settings, deployment.secrets(), leases, monitor, self._store, self._policy.health
        )
        # Unlike the loops above, these go on through a drain.
        watches = clock.keep_ticking(), leases.keep_renewing(), self._store.keep_probing(lambda: self._has_work)
        self._watches = list(map(asyncio.create_task, watches))

    async def ray_job_id(self) -> str:
        """Return the id of the Ray job whose driver started this actor."""
        return str(ray.get_runtime_context().get_job_id())

    async def warm_up(self) -> None:
        """Prepare for the first job. Call this once the API is up, or its actors would take the idle workers."""
        self._node_actors.warm_up_head(await asyncio.to_thread(cluster.nodes))

    async def wake(self) -> None:
        self._woken.set()

    async def announce(self) -> None:
        """Announce that a job may have ended, so that its dependants are settled and its long polls are woken."""
        self._announce()

    def _announce(self) -> None:
        self._signal_ending()
        self._finalize_due.set()

    def _signal_ending(self) -> None:
        self._endings += 1
        self._ending_event.set()
        self._ending_event = asyncio.Event()
        self._woken.set()

    async def next_ending(self, seen: int, timeout_s: float) -> int:
        """Wait until the count of announcements differs from `seen`, and return the count."""
        if seen == self._endings:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ending_event.wait(), timeout_s)
        return self._endings

    async def occupancy(self) -> Occupancy:
        if not self._snapshot.nodes:
            await self._snapshot.refresh(self._reserved)
        warm = [WarmGang(resources=gang.placement.shape, idle_s=idle) for gang, idle in self._pool.idle_s().items()]
        running = [(each.job.owner, each.gang.placement) for each in self._running.values() if each.gang.reserved]
        avoided = self._policy.health.avoided(time.monotonic())
        return Occupancy(self._snapshot.nodes, running, warm, avoided, self._store.cause)

    async def time_to_stop_s(self) -> float:
        """Return how long the running jobs may take to stop, with their grace periods."""
        return _HAND_BACK_TIMEOUT_S + max((each.grace_s for each in self._running.values()), default=0)

    async def drain(self, wait_s: float) -> None:
        """Stop starting jobs, give the running ones `wait_s` to end, and requeue the rest."""
        for loop in self._loops:
            loop.cancel()
        self._controllers.update({})
        self._snapshot.demand({})
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=wait_s)
        self._hand_back_all("The service is stopping")
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=await self.time_to_stop_s())
        self._pool.release_all()
        self._node_actors.release_unused(in_use=())
        with suppress(DatabaseUnavailable):
            await self._membership.leave()

    def _hand_back_all(self, cause: str) -> None:
        for launch in self._running.values():
            launch.interrupt(Interruption(Cause.HANDED_BACK, cause))

    async def _loop(self) -> None:
        last_error = None
        while True:
            self._woken.clear()
            pause_s = _POLL_S
            try:
                pause_s = _POLL_S if await self._step() else _MAINTENANCE_S
                last_error = None
            except Exception as error:
                if last_error != str(error):
                    _log.error("Cannot schedule: %s", error, exc_info=not isinstance(error, DatabaseUnavailable))
                last_error = str(error)
                self._trusts_leases_from = time.monotonic() + self._settings.lease_s
                await asyncio.sleep(_POLL_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause_s):
                    await self._woken.wait()

    async def _step(self) -> bool:
        """Make one scheduling pass, and return whether any job was waiting."""
        with_maintenance = time.monotonic() >= self._maintenance_due
        if with_maintenance:
            await self._maintain()
        # A job that we are about to claim, or have only just ended, may still read as queued.
        launches = dict(self._running)
        launched = {job_id: (each.job.owner, each.gang.placement.shape) for job_id, each in launches.items()}
        may_grow = any(each.could_grow for each in launches.values())
        waiting, allowances, gangless, must_settle = await self._database.read(_read_queue, launched, may_grow)
        if must_settle or await self._has_overlooked_dependants():
            await self._database.write(queue.settle_dependants)
            self._full_scan_due = 0  # each call settles a limited number, so scan again
            self._announce()
            waiting, allowances, gangless, _ = await self._database.read(_read_queue, launched, may_grow)
        if self._membership.is_superseded:
            waiting, gangless, may_grow = [], {}, False
        self._controllers.update(gangless)
        self._has_work = bool(waiting or self._running)
        if reason := self._store.waiting_reason:
            await self._store_reasons({job.id: reason for job in waiting if job.waiting_reason != reason})
        elif waiting or may_grow:
            decision = self._decide(waiting, launches, allowances)
            self._carry_out(decision, waiting, with_maintenance=with_maintenance)
            await self._store_reasons(self._changed_reasons(decision, waiting))
        if reason or not (waiting or may_grow):
            self._snapshot.demand({})
        return bool(waiting)

    def _decide(
        self, waiting: Sequence[queue.Queued], launches: Mapping[str, Launch], allowances: Mapping[str, caps.Allowance]
    ) -> Decision[Gang]:
        # An interrupted job counts until the queue shows it, or the policy would forget what it has promised.
        running = [
            launch.as_running()
            for job_id, launch in launches.items()
            if launch.is_interrupted or (job_id in self._running and not launch.gang.killed)
        ]
        warm = {gang: gang.placement for gang in self._pool.idle_s()}
        return self._policy.decide(waiting, self._snapshot.nodes, running, warm, allowances, time.monotonic())

    def _carry_out(self, decision: Decision[Gang], waiting: Sequence[queue.Queued], *, with_maintenance: bool) -> None:
        is_placing = decision.cold_starts or not all(gang.reserved or gang.killed for gang in self._busy())
        if is_placing or self._policy.promises:
            self._snapshot.demand({})  # or a demand group might take the room first
        elif with_maintenance or not decision.unmet:
            self._snapshot.demand(decision.unmet, decision.avoiding)
        for gang in decision.evictions:
            self._pool.take(gang).kill()
        for job_id, workers in decision.stops.items():
            self._running[job_id].resize(workers)
        for job in waiting:
            if job.id in decision.warm_starts:
                self._launch(job, self._pool.take(decision.warm_starts[job.id]))
            elif job.id in decision.cold_starts:
                self._launch(job, Gang(decision.cold_starts[job.id], self._node_actors))

    def _changed_reasons(self, decision: Decision[Gang], waiting: Sequence[queue.Queued]) -> dict[str, str]:
        """Return the reasons to store: at once those with a new cause, and now and then those with a new place."""
        stored = {job.id: job.waiting_reason or "" for job in waiting}
        if time.monotonic() >= self._places_due:
            self._places_due, due = time.monotonic() + _PLACES_S, list(decision.reasons)
        else:
            due = [job_id for job_id, cause in decision.reasons.items() if not stored[job_id].startswith(cause)]
        reasons = decision.full_reasons() if due else {}
        return {job_id: reasons[job_id] for job_id in due if reasons[job_id] != stored[job_id]}

    async def _store_reasons(self, reasons: Mapping[str, str]) -> None:
        if reasons:
            await self._database.write(queue.set_waiting_reasons, reasons)

    async def _has_overlooked_dependants(self) -> bool:
        """Scan all blocked jobs every few seconds, since their parents may have ended while no scheduler ran."""
        if time.monotonic() < self._full_scan_due:
            return False
        self._full_scan_due = time.monotonic() + _FULL_SCAN_S
        return await self._database.read(queue.has_dependants_to_settle)

    async def _maintain(self) -> None:
        self._maintenance_due = time.monotonic() + _MAINTENANCE_S
        self._finalize_due.set()
        await self._snapshot.refresh(self._reserved)
        live_nodes = {node.id for node in self._snapshot.nodes}
        self._pool.release_stale(live_nodes)
        for gang in self._busy():
            if gang.reserved and not gang.members and not live_nodes.issuperset(gang.placement.nodes):
                gang.kill()  # its actors would wait for that node for ever
        busy = [gang.placement for gang in self._busy() if gang.reserved]
        await self._membership.refresh(self._snapshot.nodes, busy, [gang.placement for gang in self._pool.idle_s()])
        if self._membership.is_superseded:
            self._pool.release_all()  # so that its nodes can go, and make room for the newer cluster's
            self._node_actors.release_unused(self._nodes_in_use())
        else:
            self._node_actors.release_stale(live_nodes, self._nodes_in_use())
        if self._membership.drain_is_over:
            self._hand_back_all("A newer cluster takes over")
        trusts = time.monotonic() >= self._trusts_leases_from
        recovered = await self._database.write(attempts.recover, self._name, self._running.keys(), trusts_leases=trusts)
        for job_id in recovered:
            with logs.about(job_id=job_id):
                _log.warning("Recovered from a scheduler or cluster that was lost")
        if await self._database.write(attempts.fail_overdue) or recovered:
            self._announce()

    def _busy(self) -> list[Gang]:
        return [each.gang for each in self._running.values()]

    def _nodes_in_use(self) -> set[str]:
        return {node for gang in (*self._busy(), *self._pool.idle_s()) for node in gang.placement.nodes}

    def _reserved(self) -> list[Placement]:
        return [gang.placement for gang in (*self._busy(), *self._pool.idle_s()) if gang.reserved]

    def _launch(self, job: queue.Queued, gang: Gang) -> None:
        self._running[job.id] = launch = Launch(job, gang)
        with logs.about(job_id=job.id, owner=job.owner):
            task = asyncio.create_task(self._run(launch))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run(self, launch: Launch) -> None:
        try:
            await launch.run(self._name, self._attempt_context)
        finally:
            del self._running[launch.job.id]
            if launch.gang.reserved and launch.gang.members:
                self._pool.keep(launch.gang)
            else:
                launch.gang.kill()
            self._signal_ending()


def _read_queue(
    connection: sa.Connection, launched: Mapping[str, tuple[str, Resources]], may_grow: bool
) -> tuple[list[queue.Queued], dict[str, caps.Allowance], dict[str, str], bool]:
    """Return the next jobs, their owners' allowances, the controllers' jobs, and whether dependants need settling."""
    waiting = [job for job in queue.heads(connection, _JOBS_PER_SUBQUEUE) if job.id not in launched]
    allowances = caps.allowances(connection, launched) if waiting or may_grow else {}
    return waiting, allowances, controlled.ready(connection), queue.has_dependants_to_settle(connection, thorough=False)


async def _keep_trimming_heap() -> None:
    """Return free memory now and then. Many threads take turns at the work, and each arena would keep its own peak."""
    while True:
        await asyncio.sleep(_TRIM_HEAP_S)
        await asyncio.to_thread(trim_heap)
