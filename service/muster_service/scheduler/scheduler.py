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
from muster_service.policy.packing import Placement, nodes_at_most
from muster_service.scheduler import finalize
from muster_service.scheduler.assignments import grace_s_of
from muster_service.scheduler.attempt import Attempt, AttemptContext
from muster_service.scheduler.cluster_snapshot import ClusterSnapshot, Occupancy
from muster_service.scheduler.leases import Leases
from muster_service.scheduler.membership import Membership
from muster_service.scheduler.service_log import open_log
from muster_service.settings import Deployment
from muster_service.store import attempts, caps, controlled, queue
from muster_service.store.database import Database, DatabaseUnavailable, retry_until_available
from muster_workers.base import logs, outages
from muster_workers.base.messages import RankSettings

_log = logging.getLogger(__name__)

_POLL_S = 0.25  # polling is only a fallback, since the API and ending jobs wake the loop
_MAINTENANCE_S = 1  # this is also the polling interval while no job waits
_JOBS_PER_SUBQUEUE = 32
_FULL_SCAN_S = 5
_PREEMPTION_TIMEOUT_S = 15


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
        self._policy = Policy(settings.overtake_s, nodes_at_most(settings.node_groups))
        self._snapshot = ClusterSnapshot()
        self._pool = WarmPool(settings.warm_idle_s)
        self._running: dict[str, Gang] = {}
        self._owners: dict[str, str] = {}
        self._grace_s: dict[str, float] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._maintenance_due = self._full_scan_due = 0.0
        self._woken = asyncio.Event()
        self._endings = 0
        self._ending_event = asyncio.Event()
        self._preemption: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._finalize_due = asyncio.Event()
        at_most = nodes_at_most(settings.node_groups)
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
        running = [gang.placement for gang in self._running.values() if gang.reserved]
        avoided = self._policy.health.avoided(time.monotonic())
        return Occupancy(self._snapshot.nodes, running, warm, avoided, self._store.cause)

    async def time_to_stop_s(self) -> float:
        """Return how long the running jobs may take to stop, with their grace periods."""
        return _PREEMPTION_TIMEOUT_S + max(self._grace_s.values(), default=0)

    async def drain(self, wait_s: float) -> None:
        """Stop starting jobs, give the running ones `wait_s` to end, and requeue the rest."""
        for loop in self._loops:
            loop.cancel()
        self._controllers.update({})
        self._snapshot.demand({})
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=wait_s)
        self._preempt_all("The service is stopping")
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=await self.time_to_stop_s())
        self._pool.release_all()
        self._node_actors.release_unused(in_use=())
        with suppress(DatabaseUnavailable):
            await self._membership.leave()

    def _preempt_all(self, cause: str) -> None:
        """Preempt every attempt that has been launched so far, which requeues its job."""
        self._preemption.set_result(cause)
        self._preemption = asyncio.get_running_loop().create_future()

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
        launched = {job_id: (self._owners[job_id], gang.placement.shape) for job_id, gang in self._running.items()}
        waiting, allowances, gangless, must_settle = await self._database.read(_read_queue, launched)
        if must_settle or await self._has_overlooked_dependants():
            await self._database.write(queue.settle_dependants)
            self._full_scan_due = 0  # each call settles a limited number, so scan again
            self._announce()
            waiting, allowances, gangless, _ = await self._database.read(_read_queue, launched)
        if self._membership.is_superseded:
            waiting, gangless = [], {}
        self._controllers.update(gangless)
        self._has_work = bool(waiting or self._running)
        if reason := self._store.waiting_reason:
            await self._store_reasons(waiting, {job.id: reason for job in waiting})
        elif waiting:
            await self._start_jobs(waiting, allowances, with_maintenance=with_maintenance)
        if reason or not waiting:
            self._snapshot.demand({})
        return bool(waiting)

    async def _start_jobs(
        self, waiting: Sequence[queue.Queued], allowances: Mapping[str, caps.Allowance], *, with_maintenance: bool
    ) -> None:
        alive = [gang for gang in self._running.values() if not gang.killed]
        decision = self._policy.decide(
            waiting,
            self._snapshot.nodes,
            [gang.placement for gang in alive],
            {gang: gang.placement for gang in self._pool.idle_s()},
            allowances,
            time.monotonic(),
        )
        if decision.cold_starts or not all(gang.reserved for gang in alive):
            self._snapshot.demand({})  # or a demand group might take the room first
        elif with_maintenance or not decision.unmet:
            self._snapshot.demand(decision.unmet, decision.avoiding)
        for gang in decision.evictions:
            self._pool.take(gang).kill()
        for job in waiting:
            if job.id in decision.warm_starts:
                self._launch(job, self._pool.take(decision.warm_starts[job.id]))
            elif job.id in decision.cold_starts:
                self._launch(job, Gang(decision.cold_starts[job.id], self._node_actors))
        await self._store_reasons(waiting, decision.reasons)

    async def _store_reasons(self, waiting: Sequence[queue.Queued], reasons: Mapping[str, str]) -> None:
        known = {job.id: job.waiting_reason for job in waiting}
        if changed := {job_id: reason for job_id, reason in reasons.items() if reason != known[job_id]}:
            await self._database.write(queue.set_waiting_reasons, changed)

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
        for gang in self._running.values():
            if gang.reserved and not gang.members and not live_nodes.issuperset(gang.placement.nodes):
                gang.kill()  # its actors would wait for that node for ever
        busy = [gang.placement for gang in self._running.values() if gang.reserved]
        await self._membership.refresh(self._snapshot.nodes, busy, [gang.placement for gang in self._pool.idle_s()])
        if self._membership.is_superseded:
            self._pool.release_all()  # so that its nodes can go, and make room for the newer cluster's
            self._node_actors.release_unused(self._nodes_in_use())
        else:
            self._node_actors.release_stale(live_nodes, self._nodes_in_use())
        if self._membership.drain_is_over:
            self._preempt_all("A newer cluster takes over")
        trusts = time.monotonic() >= self._trusts_leases_from
        recovered = await self._database.write(attempts.recover, self._name, self._running.keys(), trusts_leases=trusts)
        for job_id in recovered:
            with logs.about(job_id=job_id):
                _log.warning("Recovered from a scheduler or cluster that was lost")
        if await self._database.write(attempts.fail_overdue) or recovered:
            self._announce()

    def _nodes_in_use(self) -> set[str]:
        return {node for gang in (*self._running.values(), *self._pool.idle_s()) for node in gang.placement.nodes}

    def _reserved(self) -> list[Placement]:
        return [gang.placement for gang in (*self._running.values(), *self._pool.idle_s()) if gang.reserved]

    def _launch(self, job: queue.Queued, gang: Gang) -> None:
        self._running[job.id], self._owners[job.id] = gang, job.owner
        with logs.about(job_id=job.id, owner=job.owner):
            task = asyncio.create_task(self._run(job, gang, self._preemption))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run(self, job: queue.Queued, gang: Gang, preemption: asyncio.Future[str]) -> None:
        """Claim and run the job once its whole gang has room, so that waiting for room costs no attempt."""
        warm, lease_s = bool(gang.members), self._settings.lease_s
        try:
            if not await gang.get_ready() or preemption.done():
                gang.kill()
            elif claim := await retry_until_available(
                self._database.write, attempts.claim, job.id, self._name, lease_s, gang=gang.id, warm=warm
            ):
                with logs.about(kind=claim.request["kind"], attempt=claim.fence.attempt):
                    self._grace_s[job.id] = grace_s_of(claim)
                    _log.info("Starting on %s, which is %s", gang.id, "warm" if warm else "new")
                    await Attempt(claim, job.title, gang, self._attempt_context).run(preemption)
        except Exception:
            _log.exception("The attempt broke off")  # `recover` will requeue it
            gang.kill()
        finally:
            del self._running[job.id], self._owners[job.id]
            self._grace_s.pop(job.id, None)
            if gang.reserved and gang.members:
                self._pool.keep(gang)
            else:
                gang.kill()
            self._signal_ending()


def _read_queue(
    connection: sa.Connection, launched: Mapping[str, tuple[str, Resources]]
) -> tuple[list[queue.Queued], dict[str, caps.Allowance], dict[str, str], bool]:
    """Return the next jobs, their owners' allowances, the controllers' jobs, and whether dependants need settling."""
    waiting = [job for job in queue.heads(connection, _JOBS_PER_SUBQUEUE) if job.id not in launched]
    allowances = caps.allowances(connection, launched) if waiting else {}
    return waiting, allowances, controlled.ready(connection), queue.has_dependants_to_settle(connection, thorough=False)
