"""Runs one attempt on a gang, collects its progress and logs, and finds the root cause of a fault."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from muster.wire.jobs import ErrorCode, JobError, Progress, RankInfo
from muster.wire.kinds import runs_a_program
from muster_service.gangs.fault_detection import FaultDetector
from muster_service.gangs.gang import Gang
from muster_service.gangs.monitor import Monitor, Watched
from muster_service.gangs.store_outages import StoreProbe
from muster_service.gangs.throughput import Throughput
from muster_service.policy.node_health import NodeFault
from muster_service.policy.running import Pace
from muster_workers.agent.log_capture import LogReader, as_lines, last_lines
from muster_workers.base.error_texts import UNCERTAIN_DEVICE_FAULTS, device_fault_in
from muster_workers.base.failures import RankError
from muster_workers.base.messages import Assignment, Heartbeat, Outcome, Prepared, RankAssignment

_TERMINATION_POLL_S = 0.05
_ROOT_CAUSE_WAIT_POLLS = 20
_START_TIMEOUT_S = 600
_FINISH_TIMEOUT_S = 10
_LOG_TAIL_CHARACTERS = 2000
_UNRESPONSIVE_S = 5
_STUCK_SAVING_S = 120
_SHORTEST_RESTART_S = 2  # A warm gang starts at once, but one of another size is new.
_NO_HEARTBEAT = Heartbeat()


class _Fault(Exception):
    def __init__(self, error: JobError) -> None:
        self.error = error


class Supervisor:
    def __init__(self, gang: Gang, title: str, monitor: Monitor, store: StoreProbe) -> None:
        self.dashboard_path: str | None = None
        """The path of rank 0's task in Ray's dashboard, once there is a task."""
        self.ranks: list[RankInfo] = []
        """The gang's ranks, once the job runs."""
        self.logs: list[tuple[int, str]] = []
        """Whole log lines, each with its rank. The caller removes those that it has stored."""
        self.has_grace = True
        """Whether `stop` gives a user's program time to save. The caller clears it for a stale attempt."""
        self.has_saved = asyncio.Event()
        """It is set whenever a user's program has saved a file."""
        self.node_fault: NodeFault | None = None
        """The node that is to blame for the attempt's error, if one is."""
        self._job: Assignment | None = None
        self._running_since: float | None = None
        self._heartbeats: dict[int, Heartbeat] = {}
        self._gang = gang
        self._title = title
        self._monitor = monitor
        self._store = store
        self._detector = FaultDetector(gang, monitor, store, self._describe)
        self._readers: list[LogReader] = []
        self._throughput = Throughput()
        self._log_tails: dict[int, str] = defaultdict(str)

    def progress(self) -> Progress:
        return self._throughput.progress(time.monotonic())

    def pace(self, launched_at: float) -> Pace | None:
        """Estimate the work that is left, and take the time that this attempt needed to begin for that of a restart."""
        if not (self._job and self._running_since):
            return None
        progress, began_at = self.progress(), self._throughput.first_work_at
        remaining_s = progress.remaining_s
        if progress.total is None and runs_a_program(self._job.kind):
            # Where nothing else is known, a program is likely to go on for as long again.
            remaining_s, began_at = time.monotonic() - self._running_since, self._running_since
        if remaining_s is None or began_at is None:
            return None
        return Pace(remaining_s, max(began_at - launched_at, _SHORTEST_RESTART_S))

    @property
    def waiting_reason(self) -> str | None:
        return self._store.waiting_reason or self._detector.outage_on_nodes.waiting_reason

    async def run(self, job: Assignment, stall_timeout_s: float, advice_on_memory: str) -> Outcome:
        """Run the job. If this is cancelled or gives no result, the gang is unusable: call `stop`."""
        try:
            async with asyncio.timeout(_START_TIMEOUT_S):
                await self._gang.start()
        except (RayError, TimeoutError) as error:
            if node := self._gang.failed_to_start_on:
                self.node_fault = NodeFault(node)
            message = f"The gang did not start: {str(error) or 'it timed out'}"
            return Outcome(error=JobError(code=ErrorCode.WORKER_LOST, message=message))
        self._job, members = job, self._gang.members
        for *_, assigned in members:
            path = Path(assigned.location.log_folder, f"muster-{job.job_id}-{job.attempt}-rank{assigned.rank}.log")
            self._readers.append(LogReader(str(path)))
        try:
            return await self._run_on_ranks(job, stall_timeout_s)
        except _Fault as fault:
            # A rank that was killed could give no advice itself.
            if fault.error.code == ErrorCode.OUT_OF_MEMORY and not fault.error.traceback:
                fault.error.message += f"; {advice_on_memory}"
            self._blame_node_for(fault.error)
            return Outcome(error=fault.error)

    async def stop(self, error: JobError | None = None) -> JobError | None:
        """Let a user's program save, kill the gang, and fetch the rest of its logs.

        Return `error`, with a dead rank's last output added.
        """
        if self.ranks and self._job and runs_a_program(self._job.kind):
            await asyncio.gather(*(self._terminate(rank, self._job.grace_s) for rank in range(len(self._readers))))
        self._gang.kill()
        by_node = defaultdict(list)
        for rank in range(len(self._readers)):
            by_node[self._gang.members[rank].assigned.location.node].append(rank)
        await asyncio.gather(*(self._clean_up(node, ranks) for node, ranks in by_node.items()))
        self._readers = []
        if error and error.code == ErrorCode.WORKER_LOST and error.rank is not None and not error.traceback:
            # NCCL's watchdog aborts its process when it meets a GPU's error, which then shows only in the log.
            self._blame_node_for(error, device_fault_in(self._log_tails[error.rank]))
            return error.model_copy(update={"traceback": self._log_tails[error.rank] or None})
        return error

    def add_to_log(self, rank: int | None, text: str) -> None:
        self.logs.append((rank or 0, as_lines(text)))

    async def _run_on_ranks(self, job: Assignment, stall_timeout_s: float) -> Outcome:
        members = self._gang.members
        watched = [
            Watched(assigned.location.node, name, reader, partial(self._record_heartbeat, assigned.rank))
            for (_, name, assigned), reader in zip(members, self._readers, strict=True)
        ]
        with self._monitor.watching(watched):
            preparations = self._call(
                "prepare", "preparing on", lambda assigned: (assigned, job, self._readers[assigned.rank].path)
            )
            # A rank shows no progress while it loads torch's libraries, so it gets at least a minute.
            prepared: list[Prepared] = await self._gather_replies(preparations, max(stall_timeout_s, 60))
            self.ranks = [member.assigned.info(each.pid) for member, each in zip(members, prepared, strict=True)]
            self._running_since = time.monotonic()
            outcomes: list[Outcome] = await self._gather_replies(
                self._call("run", "on", lambda _: (prepared[0].rendezvous_uri,)), stall_timeout_s
            )
        calls = [each.actor.finish.remote(*log.position()) for each, log in zip(members, self._readers, strict=True)]
        try:
            for rank, heartbeat in enumerate(await asyncio.wait_for(asyncio.gather(*calls), _FINISH_TIMEOUT_S)):
                self._record_heartbeat(rank, heartbeat, last=True)
            self._readers = []
        except (RayError, TimeoutError):  # The work is done, so a rank that dies now costs only the gang.
            await self.stop()
        return replace(outcomes[0], report=[*outcomes[0].report, *self._throughput.history.report()])

    def _call(self, method: str, activity: str, arguments: Callable[[RankAssignment], tuple[Any, ...]]) -> list[Any]:
        """Call a method on every rank, as tasks that Ray's dashboard shows under the job's name."""
        calls = [
            getattr(actor, method)
            .options(name=f"{self._title} rank {assigned.rank} {activity} {self._gang.id}", enable_task_events=True)
            .remote(*arguments(assigned))
            for actor, _, assigned in self._gang.members
        ]
        self.dashboard_path = f"#/jobs/{calls[0].job_id().hex()}/tasks/{calls[0].task_id().hex()}"
        return calls

    async def _gather_replies(self, calls: Sequence[Awaitable[Any]], stall_timeout_s: float) -> list[Any]:
        """Return every rank's reply. Raise `_Fault` with the root cause if a rank fails, dies or stalls."""
        self._detector.reset()
        replies = [asyncio.ensure_future(self._reply(rank, call)) for rank, call in enumerate(calls)]
        detecting = asyncio.ensure_future(self._detector.next_fault(stall_timeout_s))
        clock, pending = self._monitor.clock, set(replies)
        peer_error: JobError | None = None
        give_up_at = float("inf")
        try:
            while pending:
                timeout_s = self._monitor.interval_s if peer_error else None
                awaited = pending if peer_error else {*pending, detecting}
                done = (await asyncio.wait(awaited, timeout=timeout_s, return_when="FIRST_COMPLETED"))[0] & pending
                pending -= done
                for error in (reply.result() for reply in done if isinstance(reply.result(), JobError)):
                    if not _only_lost_a_peer(error):
                        raise _Fault(error)
                    # A rank often says that it has lost a peer before that peer's death is known.
                    peer_error = peer_error or error
                    give_up_at = min(give_up_at, clock.now() + _ROOT_CAUSE_WAIT_POLLS * self._monitor.interval_s)
                if peer_error:
                    # A rank whose program has failed first stores its files, and says why only then.
                    is_saving = any(self._is_saving(rank) for rank, reply in enumerate(replies) if not reply.done())
                    if (clock.now() > give_up_at and not is_saving) or not pending:
                        raise _Fault(self._detector.silent_rank() or peer_error)
                elif detecting.done() and pending:
                    raise _Fault(detecting.result())
            return [reply.result() for reply in replies]
        finally:
            for task in (*replies, detecting):
                task.cancel()

    async def _reply(self, rank: int, call: Awaitable[Any]) -> Any:
        try:
            return await call
        except RayTaskError as error:
            return JobError(code=ErrorCode.INTERNAL, message=repr(error.cause), rank=rank, traceback=str(error))
        except OutOfMemoryError:
            message = f"Ray killed {self._describe(rank)} because its node was running out of memory"
            return JobError(code=ErrorCode.OUT_OF_MEMORY, message=message, rank=rank)
        except RayError:
            message = f"Lost {self._describe(rank)}: its process crashed or was killed, or its node is gone"
            return JobError(code=ErrorCode.WORKER_LOST, message=message, rank=rank)
        finally:
            self._detector.watchdogs[rank].record_return(self._monitor.clock.now())

    def _record_heartbeat(self, rank: int, heartbeat: Heartbeat, *, last: bool = False) -> None:
        if not heartbeat.is_frozen:
            watchdog = self._detector.watchdogs[rank]
            watchdog.record_heartbeat(self._monitor.clock.now(), heartbeat.activity, heartbeat.waiting)
        if heartbeat.saves != self._heartbeats.get(rank, _NO_HEARTBEAT).saves:
            self.has_saved.set()
        self._heartbeats[rank] = heartbeat
        self._throughput.record(rank, heartbeat.reading)
        self._log(rank, heartbeat.log, last=last)

    def _log(self, rank: int, data: bytes, *, last: bool) -> None:
        if text := self._readers[rank].feed(data, last=last):
            self.logs.append((rank, text))
            self._log_tails[rank] = last_lines(self._log_tails[rank] + text, _LOG_TAIL_CHARACTERS)

    def _is_saving(self, rank: int) -> bool:
        is_stuck = self._monitor.clock.now() - self._detector.watchdogs[rank].progressed_at > _STUCK_SAVING_S
        return self._heartbeats.get(rank, _NO_HEARTBEAT).stage == "saving" and not is_stuck

    async def _terminate(self, rank: int, grace_s: float) -> None:
        """Have the rank's program sent SIGTERM, and wait until it has ended and its files are stored."""
        actor, grace_ends_at = self._gang.members[rank].actor, time.monotonic() + grace_s
        while self.has_grace:
            call = actor.heartbeat.remote(*self._readers[rank].position(), terminate=True)
            try:
                heartbeat = await asyncio.wait_for(call, max(grace_ends_at - time.monotonic(), _UNRESPONSIVE_S))
            except (RayError, TimeoutError):
                return
            self._record_heartbeat(rank, heartbeat)
            if heartbeat.is_frozen:
                return
            is_running = heartbeat.stage == "running" and time.monotonic() < grace_ends_at + _UNRESPONSIVE_S
            if not (is_running or self._is_saving(rank)):
                return
            await asyncio.sleep(_TERMINATION_POLL_S)

    async def _clean_up(self, node: str, ranks: list[int]) -> None:
        assert self._job is not None
        remainders = await self._gang.nodes.clean_up(
            node, self._job, [self._readers[rank].position() for rank in ranks]
        )
        for rank, remainder in zip(ranks, remainders, strict=True):
            self._log(rank, remainder, last=True)

    def _blame_node_for(self, error: JobError, device_fault: str | None = None) -> None:
        is_lost = error.code == ErrorCode.WORKER_LOST and not _only_lost_a_peer(error)
        if error.rank is not None and (is_lost or _is_node_fault(error)):
            location = self._gang.members[error.rank].assigned.location
            device_fault = error.device_fault if isinstance(error, RankError) and error.device_fault else device_fault
            # A job's own variables or build of torch may be what hides the GPU.
            assert self._job is not None
            runtime = self._job.runtime
            is_certain = location.gpus and not (runtime.env or runtime.pip or device_fault in UNCERTAIN_DEVICE_FAULTS)
            self.node_fault = NodeFault(location.node, device_fault if is_certain else None)

    def _describe(self, rank: int) -> str:
        location = self._gang.members[rank].assigned.location
        return f"rank {rank} (pid {self.ranks[rank].pid if self.ranks else location.pid} on {location.address})"


def _is_node_fault(error: JobError) -> bool:
    return isinstance(error, RankError) and error.is_node_fault


def _only_lost_a_peer(error: JobError) -> bool:
    return error.code == ErrorCode.WORKER_LOST and bool(error.traceback) and not _is_node_fault(error)
