"""The routes that read, cancel and delete jobs."""

import asyncio
import logging
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query

from muster.wire.base import suggestion
from muster.wire.jobs import JobInfo, JobPage, State
from muster.wire.kinds import KINDS
from muster.wire.requests import refusal
from muster_service.api.auth import JobId
from muster_service.api.backend import BackendDep
from muster_service.api.filters import Cursor, FiltersDep
from muster_service.store import deletions, endings, records
from muster_workers.base import logs
from muster_workers.base.failures import StorageFailed
from muster_workers.base.iterators import mapped
from muster_workers.storage import layout

router = APIRouter()

_log = logging.getLogger(__name__)

_DELETING_THREADS = 8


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
    if kind is not None and kind not in KINDS:
        raise refusal("kind", f"unknown kind {kind!r:.80}{suggestion(kind, KINDS)}")
    after = int(cursor) if cursor else None
    return await backend.database.read(records.page, filters, limit=limit, state=state, kind=kind, cursor=after)


@router.get("/jobs/{id}")
async def get_job(job_id: JobId, backend: BackendDep, wait: Annotated[float, Query(ge=0, le=60)] = 0) -> JobInfo:
    """Return the job. With `wait`, the reply comes as soon as the job has ended, or after that many seconds."""
    with backend.scheduler.ending_of(job_id) as ended:
        job = await backend.database.read(records.get, job_id)
        if job.state.ended or not wait:
            return job
        with suppress(TimeoutError):
            await asyncio.wait_for(ended.wait(), wait)
    return await backend.database.read(records.get, job_id)


@router.post("/jobs/{id}/cancel")
async def cancel_job(job_id: JobId, backend: BackendDep) -> JobInfo:
    """Cancel the job, or a sweep with its jobs. One that has ended stays as it is, so this is safe to repeat."""
    job = await backend.database.write(endings.cancel, job_id)
    backend.scheduler.announce_ending()
    with logs.about(job_id=job.id, kind=job.kind, owner=job.owner):
        _log.info("Asked to cancel; it is now %s", job.state)
    return job


@router.delete("/jobs/{id}", status_code=204)
async def delete_job(job_id: JobId, backend: BackendDep) -> None:
    """Remove an ended job, with its logs and artifacts. A sweep's jobs go with it."""
    deleted = await backend.database.write(deletions.delete, job_id)
    folders = map(layout.job_folder, deleted)
    with suppress(StorageFailed):  # the scheduler's clean-up finishes the work
        await asyncio.to_thread(lambda: list(mapped(backend.storage.delete_folder, folders, _DELETING_THREADS)))
