"""Removes old jobs and uploads, and the objects that deleted jobs and faults have left in the store.

It touches only jobs that this database knows, so it is safe on a store that is shared with another database.
"""

import asyncio
import logging
from contextlib import suppress

from muster_service.settings import Settings
from muster_service.store import clusters, counters, deletions, expiry, records, uploads
from muster_service.store.database import Database, DatabaseUnavailable
from muster_service.store.errors import Absent, NoSuchJob, WrongState
from muster_workers.base import logs
from muster_workers.storage import Storage, layout, open_storage
from muster_workers.storage.uploads import Pieces

_log = logging.getLogger(__name__)

_LONGEST_PAUSE_S = 3600
_COMPACT_EVERY_S = 60
# An abandoned attempt may go on writing for a while after its job is deleted.
_LATE_WRITES_S = 600


async def keep_cleaning(database: Database, settings: Settings) -> None:
    retention_s = settings.retention_s
    while True:
        try:
            await clean_up(database, await asyncio.to_thread(open_storage, settings.store), retention_s)
        except Exception:
            _log.exception("The clean-up of the store failed, and will be tried again")
        await asyncio.sleep(min(max(retention_s / 4, 1), _LONGEST_PAUSE_S) if retention_s else _LONGEST_PAUSE_S)


async def keep_compacting(database: Database) -> None:
    while True:
        await asyncio.sleep(_COMPACT_EVERY_S)
        with suppress(DatabaseUnavailable):
            await database.write(counters.compact)
            await database.write(clusters.forget_old)


async def clean_up(database: Database, storage: Storage, retention_s: float | None) -> None:
    if retention_s:
        cause = f"removed by retention, which keeps a job for {retention_s / 86_400:g} days unless it is pinned"
        for job_id in await database.read(expiry.expired, retention_s):
            with suppress(NoSuchJob, WrongState):  # another scheduler was first, or it has been pinned, or is needed
                for job in await database.write(deletions.delete, job_id, deletions.Order(cause, spares_pinned=True)):
                    with logs.about(job_id=job.id, kind=job.kind):
                        _log.info("Removed by retention, with %s stored bytes", f"{job.stored_bytes:,}")
        for old in await database.read(uploads.expired, retention_s):
            with suppress(Absent, WrongState):
                await delete_upload(database, storage, old.owner, old.sha256, unused_for_s=retention_s)
                _log.info("Removed by retention: %s's upload %s, of %s bytes", old.owner, old.sha256, f"{old.size:,}")
    deleted = await database.read(deletions.pending)
    for job_id, age_s in deleted.items():
        await asyncio.to_thread(storage.delete_folder, layout.job_folder(job_id))
        if age_s > _LATE_WRITES_S:
            await database.write(deletions.forget, job_id)
    if retention_s:  # this comes last, since it needs S3 permissions that nothing else does
        for upload in await asyncio.to_thread(storage.unfinished_uploads):
            owner = layout.job_of(upload.key) or ""
            state = (await database.read(records.states, [owner])).get(owner)
            if owner in deleted or (state and state.ended):
                await asyncio.to_thread(upload.abort)


async def delete_upload(database: Database, storage: Storage, owner: str, sha256: str, unused_for_s: float = 0) -> None:
    await database.write(uploads.withdraw, owner, sha256, unused_for_s=unused_for_s)
    await asyncio.to_thread(Pieces(storage, owner, sha256).delete)
    await database.write(uploads.forget, owner, sha256)
