"""The routes that read, change and cancel jobs."""

import asyncio
import logging
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Request

from muster.wire.jobs import JobInfo, JobPage, State
from muster.wire.requests import JobChanges, parse
from muster_service.api import bodies, openapi
from muster_service.api.auth import JobId
from muster_service.api.backend import Backend, BackendDep
from muster_service.api.filters import Cursor, FiltersDep, known_kind
from muster_service.store import changes, endings, queue, records
from muster_service.store.submissions import IN_LINE
from muster_workers.base import logs

router = APIRouter()

_log = logging.getLogger(__name__)


@router.get("/jobs")
async def list_jobs(
    backend: BackendDep,
    filters: FiltersDep,
    state: State | None = None,
    kind: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    cursor: Cursor = None,
) -> JobPage:
    """List jobs, newest first. Pass a page's `next_cursor` as `cursor` to get the next page."""
    after, kind = int(cursor) if cursor else None, known_kind(kind)
    return await backend.database.read(records.page, filters, limit=limit, state=state, kind=kind, cursor=after)


@router.get("/jobs/{id}")
async def get_job(job_id: JobId, backend: BackendDep, wait: Annotated[float, Query(ge=0, le=60)] = 0) -> JobInfo:
    """Return the job. With `wait`, the reply comes as soon as the job has ended, or after that many seconds."""
    with backend.scheduler.ending_of(job_id) as ended:
        if wait:
            if (job := await backend.database.read(records.get, job_id)).state.ended:
                return job
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), wait)
    return await job_with_place(job_id, backend)


async def job_with_place(job_id: str, backend: Backend) -> JobInfo:
    job = await backend.database.read(records.get, job_id)
    is_far_back = job.waiting_reason == IN_LINE and job.resources.workers
    return await backend.database.read(queue.with_place, job) if is_far_back else job


@router.patch("/jobs/{id}", openapi_extra=openapi.CHANGES_BODY)
async def change_job(job_id: JobId, http: Request, backend: BackendDep) -> JobInfo:
    """Rename, label, pin or share the job, in any state."""
    return await backend.database.write(changes.apply, job_id, parse(JobChanges, await bodies.json_of(http)))


@router.post("/jobs/{id}/cancel")
async def cancel_job(job_id: JobId, backend: BackendDep) -> JobInfo:
    """Cancel the job, or a sweep with its jobs. One that has ended stays as it is, so this is safe to repeat."""
    job = await backend.database.write(endings.cancel, job_id)
    backend.scheduler.announce_ending()
    with logs.about(job_id=job.id, kind=job.kind, owner=job.owner):
        _log.info("Asked to cancel; it is now %s", job.state)
    return job
