"""The routes that delete one job, or all that match some filters."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query

from muster.wire.jobs import DeletedJob, Deletion, State
from muster.wire.requests import refusal
from muster_service.api.auth import Caller, CurrentCaller, JobId
from muster_service.api.backend import Backend, BackendDep
from muster_service.api.filters import Cursor, FiltersDep, known_kind
from muster_service.store import deletions, records
from muster_service.store.errors import NoSuchJob, WrongState
from muster_workers.base import logs
from muster_workers.base.failures import StorageFailed
from muster_workers.base.iterators import mapped
from muster_workers.storage import layout

router = APIRouter()

_log = logging.getLogger(__name__)

_DELETING_THREADS = 8
_JOBS_AT_ONCE = 50

DryRun = Annotated[bool, Query(description="Delete nothing, and answer as if it had been done.")]


@router.delete("/jobs/{id}", status_code=204)
async def delete_job(job_id: JobId, caller: CurrentCaller, backend: BackendDep, dry_run: DryRun = False) -> None:
    """Remove an ended job, with its logs and artifacts. A sweep's jobs go with it, unless they are pinned."""
    deleted = await backend.database.write(deletions.delete, job_id, _order(caller, dry_run=dry_run))
    await _delete_objects(backend, [] if dry_run else deleted)


@router.delete("/jobs")
async def delete_jobs(
    caller: CurrentCaller,
    backend: BackendDep,
    filters: FiltersDep,
    state: State | None = None,
    kind: str | None = None,
    older_than_s: Annotated[float | None, Query(ge=0, le=10**10, description="Since the job's end.")] = None,
    dry_run: DryRun = False,
    cursor: Cursor = None,
) -> Deletion:
    """Remove the next 50 jobs that match, newest first, but for those that are pinned, unended or needed.

    Repeat it with `next_cursor` as `cursor`. It needs a filter; `older_than_s=0` matches every ended job.
    """
    named_owner = caller.is_admin and filters.owner
    if not (named_owner or filters.labels or filters.q or filters.parent or state or kind) and older_than_s is None:
        raise refusal("query", "give a filter, such as `state`, `label` or `older_than_s`")
    after, kind = int(cursor) if cursor else None, known_kind(kind)
    found = await backend.database.read(
        records.page, filters, limit=_JOBS_AT_ONCE, state=state, kind=kind, cursor=after, ended_s_ago=older_than_s
    )
    order = _order(caller, dry_run=dry_run)._replace(spares_pinned=True)
    done = Deletion(deleted=[], kept={}, next_cursor=found.next_cursor)
    for job in found.jobs:
        try:
            if caller.reader not in (None, job.owner):
                raise WrongState(f"Job {job.id} is only shared with you")
            done.deleted += await backend.database.write(deletions.delete, job.id, order)
        except NoSuchJob:
            continue
        except WrongState as error:
            done.kept[job.id] = str(error)
    await _delete_objects(backend, [] if dry_run else done.deleted)
    return done


def _order(caller: Caller, *, dry_run: bool) -> deletions.Order:
    return deletions.Order(f"deleted by {caller.owner}", caller.reader, dry_run=dry_run)


async def _delete_objects(backend: Backend, deleted: Sequence[DeletedJob]) -> None:
    for job in deleted:
        with logs.about(job_id=job.id, kind=job.kind):
            _log.info("Deleted")
    folders = [layout.job_folder(job.id) for job in deleted]
    with suppress(StorageFailed):  # the scheduler's clean-up finishes the work
        await asyncio.to_thread(lambda: list(mapped(backend.storage.delete_folder, folders, _DELETING_THREADS)))
