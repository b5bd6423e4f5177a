"""Removes old jobs, and what faults have left in the store."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress

from muster.wire.jobs import State
from muster_service.settings import Settings
from muster_service.store import records
from muster_service.store.database import Database
from muster_service.store.errors import NoSuchJob, WrongState
from muster_workers.storage import Storage, layout, open_storage

_log = logging.getLogger(__name__)

_LONGEST_PAUSE_S = 3600
_IDS_IN_A_QUERY = 1000


async def keep_sweeping(database: Database, settings: Settings) -> None:
    retention_s = (settings.retention_days or 0) * 86_400
    while True:
        try:
            await sweep(database, await asyncio.to_thread(open_storage, settings.store), retention_s)
        except Exception:
            _log.exception("The retention sweep failed, and will be tried again")
        await asyncio.sleep(min(max(retention_s / 4, 1), _LONGEST_PAUSE_S))


async def sweep(database: Database, storage: Storage, retention_s: float) -> None:
    for job_id in await database.read(records.ended_before, retention_s):
        with suppress(NoSuchJob, WrongState):  # another scheduler was first, or a job still needs it
            await database.write(records.delete, job_id)
    # A job's row is older than any of its objects, so a folder without a row is never a new job's.
    # Such a folder is a deleted job's, or was filled by an abandoned attempt after its job was deleted.
    folders = await asyncio.to_thread(storage.children, layout.JOBS)
    for job_id in set(folders) - (await _states(database, folders)).keys():
        await asyncio.to_thread(storage.delete_folder, layout.job_folder(job_id))
    uploads = await asyncio.to_thread(storage.unfinished_uploads)
    owned = [(owner, upload) for upload in uploads if (owner := layout.job_of(upload.key))]
    states = await _states(database, {job_id for job_id, _ in owned})
    for job_id, upload in owned:
        if job_id not in states or states[job_id].ended:
            await asyncio.to_thread(upload.abort)


async def _states(database: Database, job_ids: Iterable[str]) -> dict[str, State]:
    ids, states = list(job_ids), dict[str, State]()
    for start in range(0, len(ids), _IDS_IN_A_QUERY):
        states |= await database.read(records.states, ids[start : start + _IDS_IN_A_QUERY])
    return states
