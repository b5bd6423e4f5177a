"""One attempt at a job, from its claim to its last write."""

import asyncio
import logging
import time
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from cachetools import LRUCache

from muster.errors import BadRequest
from muster.wire.base import Params
from muster.wire.fields import field_at
from muster.wire.jobs import ErrorCode, JobError, State
from muster.wire.kinds import runs_a_program
from muster.wire.redaction import Redactor, secrets_in
from muster.wire.requests import JobRequest, parse_job
from muster_service.gangs.gang import Gang
from muster_service.gangs.monitor import Monitor
from muster_service.gangs.store_outages import StoreProbe
from muster_service.gangs.supervisor import Supervisor
from muster_service.policy.node_health import NodeHealth
from muster_service.policy.running import Pace
from muster_service.scheduler import finalize
from muster_service.scheduler.assignments import assignment_for
from muster_service.scheduler.collector import Collector
from muster_service.scheduler.leases import Lease, Leases
from muster_service.settings import Settings
from muster_service.store import attempts, records
from muster_service.store.attempts import Claim, ClosedLog, Interruption
from muster_service.store.database import Database, retry_until_available
from muster_service.store.errors import WrongState
from muster_workers.base.failures import StorageFailed, as_job_error
from muster_workers.base.messages import Artifacts, Outcome, Stored
from muster_workers.storage import open_storage
from muster_workers.storage.artifact_lists import read_list

_log = logging.getLogger(__name__)

_MOST_SECRETS = 200  # any further secrets in a list of URLs are still hidden as parts of their URLs


@dataclass(frozen=True)
class AttemptContext:
    """What all of a scheduler's attempts share."""

    database: Database
    settings: Settings
    secrets: list[str]
    leases: Leases
    monitor: Monitor
    store: StoreProbe
    health: NodeHealth
    unavailable_since: MutableMapping[str, tuple[float, int]] = field(default_factory=lambda: LRUCache(100_000))
    """When each job first found that a service which it needs is away, and how much it had done by then."""


class Attempt:
    def __init__(self, claim: Claim, title: str, gang: Gang, context: AttemptContext) -> None:
        self._claim = claim
        self._fence = claim.fence
        self._context = context
        self._database, self._settings = database, settings = context.database, context.settings
        self._supervisor = Supervisor(gang, title, context.monitor, context.store)
        self._redact = Redactor(context.secrets)
        self._redact_result = Redactor(context.secrets)
        """Hides only the certain secrets, since a result must keep a value that merely might be one."""
        self._collector: Collector | None = None
        if runs_a_program(claim.request["kind"]):
            self._collector = Collector(database, settings.store, claim.job_id, claim.fence)
        self._lease = Lease(claim.fence, self._supervisor, self._redact, settings.dashboard_url)
        self._has_outcome = False

    @property
    def is_stopping(self) -> bool:
        return self._has_outcome or self._lease.ended.done()

    def pace(self, launched_at: float) -> Pace | None:
        pace = self._supervisor.pace(launched_at)
        if pace and self._collector:
            return pace._replace(unsaved_s=time.monotonic() - self._collector.checkpointed_at)
        return pace

    async def run(self, interrupted: asyncio.Future[Interruption]) -> None:
        """Run the attempt, and leave the gang alive only if it can take another job.

        When `interrupted` is set, the attempt stops and its job is requeued.
        """
        work = asyncio.create_task(self._work())
        tasks: list[asyncio.Task[Any]] = [work]
        if self._collector:
            collecting = self._collector.keep_collecting(self._supervisor.has_saved, self._settings.heartbeat_s / 2)
            tasks.append(asyncio.create_task(collecting))
            if field_at(self._claim.request, "resources.min_workers"):
                tasks.append(asyncio.create_task(self._collector.keep_watching_checkpoints()))
        try:
            # The lease must last until the job is published, however slow the storage is.
            with self._context.leases.keeping(self._lease):
                endings: list[asyncio.Future[Any]] = [work, self._lease.ended, interrupted]
                await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
                if work.done():
                    self._has_outcome = True
                    await self._finish(work.result())
                    return
                work.cancel()
                await self._supervisor.stop()
                if self._lease.ended.done():
                    self._lease.ended.result()
                    await self._finish_cancelled()
                else:
                    await self._close_log(interrupted.result().message)
                    await self._requeue(attempts.requeue_interrupted, interrupted.result())
                    _log.info("Handed back. %s", interrupted.result().message)
        finally:
            for task in tasks:
                task.cancel()

    async def _work(self) -> Outcome:
        try:
            request, secrets = await asyncio.to_thread(self._read_request)
            assignment = await assignment_for(self._claim, request, secrets, self._database, self._settings)
            if self._collector:
                await self._collector.take_over(self._claim.earlier_jobs)
            advice = request.params.advice_on_memory()
            try:
                async with asyncio.timeout(self._claim.remaining_s):
                    return await self._supervisor.run(assignment, request.stall_timeout_s, advice)
            except TimeoutError:
                return Outcome(error=attempts.timed_out(request.timeout_s))
        except BadRequest as refusal:  # the API accepted the request, so that API was of another release
            message = f"The job was submitted to a later release of Muster, and this one cannot run it. {refusal}"
            return Outcome(error=JobError(code=ErrorCode.BAD_INPUT, message=message))
        except WrongState as refusal:
            return Outcome(error=JobError(code=ErrorCode.BAD_INPUT, message=str(refusal)))
        except StorageFailed as failure:
            return Outcome(error=as_job_error(failure))
        except Exception as error:
            bug = as_job_error(error)
            _log.error("Hit a bug in Muster:\n%s", self._redact(bug.traceback or ""))
            return Outcome(error=bug)

    def _read_request(self) -> tuple[JobRequest[Params], list[str]]:
        """Parse the stored request, and return it with its secrets. This is slow for a large request."""
        secrets = list(islice(secrets_in(self._claim.request), _MOST_SECRETS))
        self._redact.learn(secrets)
        # Without `env` the two lists are equal, which saves a second pass over a long list of URLs.
        has_env = self._claim.request["params"].get("env")
        sure = islice(secrets_in(self._claim.request, only_sure=True), _MOST_SECRETS) if has_env else secrets
        self._redact_result.learn(sure)
        return parse_job(self._claim.request), secrets

    async def _requeue(self, requeue: Callable[..., bool], cause: str | Interruption) -> None:
        if self._collector and not self._context.store.cause:
            with suppress(StorageFailed):  # The receipts stay for the next attempt.
                await self._collector.collect()
        await retry_until_available(self._database.write, requeue, self._fence, cause)
        if await retry_until_available(self._database.read, records.any_is_stopping, [self._claim.job_id]):
            await self._finish_cancelled()

    async def _finish(self, outcome: Outcome) -> None:
        # The ranks of a job that only missed its own check have ended well, so their gang stays warm.
        if outcome.error and not (outcome.result and outcome.error.code == ErrorCode.CHECK_FAILED):
            outcome = replace(outcome, error=await self._supervisor.stop(outcome.error))
            self._note_node_fault()
        outcome = self._redacted(outcome)
        error = outcome.error
        closed = await self._close_log(error.message if error else None, error.rank if error else None)
        if closed is None:
            return
        if not error or error.code != ErrorCode.UNAVAILABLE:
            self._context.unavailable_since.pop(self._claim.job_id, None)
        if error and error.code == ErrorCode.WORKER_LOST and self._claim.attempts_left > 1:
            await self._requeue(attempts.requeue, error.message)
            _log.warning("Queued again. %s", error.message)
            return
        if error and error.code == ErrorCode.UNAVAILABLE and self._may_wait_longer():
            await self._requeue(attempts.requeue_for_outage, error.message)
            _log.warning("Queued again. %s", error.message)
            return
        own: Artifacts = {}
        added_bytes = 0
        try:
            added_bytes = await self._add_listed(outcome.artifact_lists)
            own = await self._save(closed, outcome)
            added_bytes += await self._collector.saved_bytes() if self._collector else 0
        except StorageFailed as failure:
            error = error or as_job_error(failure)
        final = Outcome(outcome.result, outcome.artifacts | own, error)
        update = (final, self._supervisor.progress(), self._lease.dashboard_url, added_bytes)
        if not await retry_until_available(self._database.write, attempts.publish, self._fence, *update):
            await self._finish_cancelled()
        elif error:
            _log.warning("Failed with %s: %s", error.code, error.message)
        else:
            _log.info("Succeeded")

    async def _add_listed(self, lists: list[Stored]) -> int:
        """Add each list's artifacts in a transaction of their own, and return their size."""
        size = 0
        for stored in lists:
            await self._context.store.wait_until_back()
            listed = await asyncio.to_thread(read_list, open_storage(self._settings.store), stored)
            if not await retry_until_available(self._database.write, attempts.add_artifacts, self._fence, listed):
                break  # `publish` fails the same fence.
            size += sum(each.size for each in listed.values())
        return size

    async def _finish_cancelled(self) -> None:
        job_id = self._claim.job_id
        state = (await retry_until_available(self._database.read, records.states, [job_id])).get(job_id)
        cause = "The job was cancelled" if state in (State.CANCELLED, None) else "Its lease ran out"
        _log.info("Stopped. %s", cause)
        if closed := await self._close_log(cause):
            with suppress(StorageFailed):  # `keep_finalizing` tries again.
                files = await self._save(closed)
                await retry_until_available(self._database.write, attempts.attach, self._fence, files)

    async def _close_log(self, ending: str | None, rank: int | None = None) -> ClosedLog | None:
        if ending:
            self._supervisor.add_to_log(rank, f"muster: attempt {self._fence.attempt} ended. {ending}")
        lines = self._lease.unstored_lines()
        closed: ClosedLog | None = await retry_until_available(
            self._database.write, attempts.close_log, self._fence, self._claim.job_id, lines
        )
        if closed:
            self._lease.mark_stored(lines, closed.cursor)
        return closed

    def _note_node_fault(self) -> None:
        fault = self._supervisor.node_fault
        if fault and (reason := self._context.health.record(self._claim.job_id, fault, time.monotonic())):
            _log.warning("Avoiding the node %s, since %s", fault.node, reason)

    def _may_wait_longer(self) -> bool:
        since, now = self._context.unavailable_since, time.monotonic()
        done = self._supervisor.progress().done
        began_at, done_before = since.get(self._claim.job_id, (now, -1))
        if done > done_before:  # The service was back meanwhile, so this is another outage.
            began_at, _ = since[self._claim.job_id] = now, done
        return now - began_at < self._settings.outage_s

    def _redacted(self, outcome: Outcome) -> Outcome:
        if error := outcome.error:
            trace = error.traceback and self._redact(error.traceback)
            error = error.model_copy(update={"message": self._redact(error.message), "traceback": trace})
        return replace(outcome, result=self._redact_result.in_result(outcome.result), error=error)

    async def _save(self, closed: ClosedLog, outcome: Outcome | None = None) -> Artifacts:
        """List what was saved, and store the result, log and report. With `outcome`, they show the job as ended."""
        await self._context.store.wait_until_back()
        job, log, _ = closed
        if outcome:
            state = State.FAILED if outcome.error else State.SUCCEEDED
            job = job.model_copy(update={"state": state, "result": outcome.result, "error": outcome.error})
        report = outcome.report if outcome else []
        if self._collector:
            await self._collector.collect()
            report = [*await self._collector.report(), *report]
        # A `run` job's report shows its result. Its log, error and params have been redacted already.
        hide = self._redact_result.in_result if job.kind == "run" else self._redact
        return await finalize.save(self._settings.store, job, self._fence.attempt, log, report, hide)
