"""Keeps a task running for each job that has a controller."""

import asyncio
import logging
from collections.abc import Mapping
from pkgutil import resolve_name

from muster.errors import RequestError
from muster.wire.jobs import ErrorCode, JobError, State
from muster.wire.kinds import KINDS
from muster.wire.requests import parse_job
from muster_service.controllers.base import Controller, ControllerContext
from muster_service.store import controlled, records, shares
from muster_service.store.database import DatabaseUnavailable
from muster_service.store.errors import Absent, WrongState
from muster_workers.base import logs
from muster_workers.base.failures import StorageFailed, as_job_error
from muster_workers.base.messages import Outcome
from muster_workers.storage import Missing

_log = logging.getLogger(__name__)

_OUTAGE_PAUSE_S = 1


def controller_of(kind: str) -> type[Controller]:
    implementation: type[Controller] = resolve_name(KINDS[kind].implementation)
    return implementation


class Controllers:
    def __init__(self, context: ControllerContext) -> None:
        self._context = context
        self._running: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}

    def update(self, ready: Mapping[str, str]) -> None:
        """Run just these jobs, given with their kinds, and tell each that something may have changed."""
        for job_id, (task, changed) in list(self._running.items()):
            changed.set()
            if task.done() or job_id not in ready:
                task.cancel()
                del self._running[job_id]
        for job_id in (each for each in ready if each not in self._running):
            with logs.about(job_id=job_id, kind=ready[job_id]):
                changed = asyncio.Event()
                self._running[job_id] = asyncio.create_task(self._run(job_id, changed)), changed

    async def _run(self, job_id: str, changed: asyncio.Event) -> None:
        database = self._context.database
        try:
            await database.write(controlled.start, job_id)
            if outcome := await self._outcome(job_id, changed):
                await database.write(controlled.finish, job_id, outcome)
                self._context.announce()
                _log.info(f"Failed with {outcome.error.code}" if outcome.error else "Succeeded")
        except (DatabaseUnavailable, StorageFailed):  # The next update begins it again.
            await asyncio.sleep(_OUTAGE_PAUSE_S)

    async def _outcome(self, job_id: str, changed: asyncio.Event) -> Outcome | None:
        try:
            job = await self._context.database.read(records.as_sent, job_id)
            if job["state"] != State.RUNNING:
                return None
            request = await asyncio.to_thread(parse_job, job["request"])
            if job["confined"]:
                await self._context.database.read(shares.check_still_shared, request.sources(), job["owner"])
            controller = await asyncio.to_thread(controller_of, request.kind)
            return await controller(job, request, self._context, changed).run()
        except (RequestError, Absent, WrongState) as refusal:
            return Outcome(error=JobError(code=ErrorCode.BAD_INPUT, message=str(refusal)))
        except Exception as error:
            if isinstance(error, DatabaseUnavailable | StorageFailed) and not isinstance(error, Missing):
                raise
            return Outcome(error=as_job_error(error))
