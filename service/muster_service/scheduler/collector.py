"""Turns what a job's program has saved in the store into the job's artifacts and curves."""

import asyncio
import hashlib
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import PurePosixPath
from typing import TypeVar

from muster_service.store import attempts, saved_files, usage
from muster_service.store.attempts import Fence
from muster_service.store.database import Database, retry_until_available
from muster_workers.base import channel
from muster_workers.base.blocks import Block
from muster_workers.base.failures import StorageFailed
from muster_workers.base.iterators import mapped
from muster_workers.base.pacing import pause_after
from muster_workers.data import curves
from muster_workers.data.parquet import from_parquet
from muster_workers.storage import Missing, Storage, Stored, layout, open_storage
from muster_workers.storage.base import Listed
from muster_workers.storage.saved import Receipt, SavedFile

T = TypeVar("T")
R = TypeVar("R")

_CALLS_AT_ONCE = 8
_LONGEST_PAUSE_S = 60
_CHECKPOINTS_POLL_S = 2

# Copying a checkpoint can take minutes, and must not keep other jobs from being finalized.
_threads = ThreadPoolExecutor(32, "collector")


class Collector:
    """Every step is safe to repeat, so any attempt or scheduler can finish what another has left."""

    def __init__(self, database: Database, store: str, job_id: str, fence: Fence) -> None:
        self._database = database
        self._store = store
        self._job_id = job_id
        self._fence = fence
        self._checkpoints = set[Listed]()
        self.checkpointed_at = time.monotonic()
        """When a new checkpoint was last seen, or else when the attempt began."""
        self._lock = asyncio.Lock()

    async def take_over(self, earlier_jobs: Sequence[str]) -> None:
        """Copy the files of the jobs that this one retries, newest first, unless an earlier attempt has done so."""
        if not earlier_jobs or any(file.attempt == 0 and file.origin != "curves" for file in await self._files()):
            return
        unfinalized = await retry_until_available(self._database.read, attempts.unfinalized, earlier_jobs)
        for job_id, fence in unfinalized.items():  # Its scheduler was lost, and may have left receipts.
            await Collector(self._database, self._store, job_id, fence).collect()
        history, last_attempt = list[SavedFile](), 0
        for job_id in reversed(earlier_jobs):  # Their attempts are numbered on, as if they were one job's.
            files = await retry_until_available(self._database.read, saved_files.of_job, job_id)
            history += [file.model_copy(update={"attempt": last_attempt + 1 + file.attempt}) for file in files]
            last_attempt = max((file.attempt for file in history), default=0)
        wanted = [file for _, file in saved_files.current(file for file in history if file.origin != "log")]
        await self._record(await self._each(self._copied, wanted))

    async def collect(self) -> None:
        """Move the receipts into the database, and merge the ranks' logs if one has changed."""
        async with self._lock:
            folder = layout.receipts_folder(self._job_id)
            keys = [f"{folder}/{name}" for name in await self._in_thread(lambda: self._storage.children(folder))]
            if keys and await self._record([file for files in await self._each(self._read, keys) for file in files]):
                await self._each(self._storage.delete, keys)
            files = await self._files("log", "curves")
            if merged := await self._in_thread(lambda: self._merged_logs(files)) if files else None:
                await self._record([merged])
            await self._count_checkpoints()

    async def keep_collecting(self, has_saved: asyncio.Event, shortest_pause_s: float) -> None:
        """Collect whenever the event is set, and first what a lost attempt may have left."""
        if self._fence.attempt > 1:
            has_saved.set()
        while await has_saved.wait():
            has_saved.clear()
            started = time.monotonic()
            try:
                await self.collect()
            except StorageFailed:  # The collection at the attempt's end reports it.
                has_saved.set()
            await asyncio.sleep(min(pause_after(time.monotonic() - started, shortest_pause_s), _LONGEST_PAUSE_S))

    async def keep_watching_checkpoints(self) -> None:
        """A checkpoint leaves no receipt, so only a listing shows it."""
        while True:
            await asyncio.sleep(_CHECKPOINTS_POLL_S)
            with suppress(StorageFailed):
                await self._count_checkpoints()

    async def report(self) -> list[Block]:
        stored = await retry_until_available(self._database.read, saved_files.curves_of, self._job_id)
        return [await self._in_thread(lambda: curves.curves_at(self._storage, stored))] if stored else []

    async def saved_bytes(self) -> int:
        return sum(stored.size for stored in saved_files.artifacts_from(await self._files()).values())

    async def _count_checkpoints(self) -> None:
        folder = layout.checkpoints_folder(self._job_id)
        found = await self._in_thread(lambda: set(self._storage.walk(folder)))
        if found != self._checkpoints:
            size = sum(file.size for file in found)
            await retry_until_available(self._database.write, usage.count_checkpoints, self._fence.seq, size)
            self._checkpoints, self.checkpointed_at = found, time.monotonic()

    @property
    def _storage(self) -> Storage:
        return open_storage(self._store)

    async def _files(self, *origins: str) -> list[SavedFile]:
        return await retry_until_available(self._database.read, saved_files.of_job, self._job_id, *origins)

    async def _record(self, files: Sequence[SavedFile]) -> bool:
        write = self._database.write
        replaced = await retry_until_available(write, saved_files.record, self._fence, self._job_id, files)
        if replaced:
            await self._each(lambda key: self._storage.delete_folder(str(PurePosixPath(key).parent)), replaced)
        return replaced is not None

    def _read(self, key: str) -> list[SavedFile]:
        with suppress(Missing):  # Another scheduler has recorded it.
            return Receipt.model_validate_json(self._storage.get(key)).files
        return []

    def _copied(self, file: SavedFile) -> SavedFile:
        assert file.stored is not None
        key = layout.saved_key(self._job_id, 0, uuid.uuid4().hex, PurePosixPath(file.stored.key).name)
        self._storage.copy(file.stored.key, key)
        # The earlier job's curves are where this job's logs begin.
        origin = "log" if file.origin == "curves" else file.origin
        return file.model_copy(
            update={"origin": origin, "attempt": 0, "stored": file.stored.model_copy(update={"key": key})}
        )

    def _merged_logs(self, files: Sequence[SavedFile]) -> SavedFile | None:
        """Write the table of all logs, unless it is current. A later attempt wins, and within one the lowest rank."""
        in_order = sorted(files, key=lambda file: (file.attempt, -file.rank))
        logs: list[Stored] = [file.stored for file in in_order if file.origin == "log" and file.stored]
        version = hashlib.sha256("".join(log.key for log in logs).encode()).hexdigest()[:32]
        key = layout.saved_key(self._job_id, 0, version, channel.METRICS)
        earlier = [file for file in files if file.origin == "curves"]
        if any(file.stored and file.stored.key == key for file in earlier):
            return None
        table = curves.merged([from_parquet(self._storage.get(log.key)).cast(curves.SCHEMA) for log in logs])
        stored = self._storage.put(key, curves.with_curves(table))
        saved_ns = max([time.time_ns(), *(file.saved_ns + 1 for file in earlier)])
        return SavedFile(origin="curves", name=channel.METRICS, rank=0, attempt=0, saved_ns=saved_ns, stored=stored)

    async def _each(self, call: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return await self._in_thread(lambda: list(mapped(call, items, _CALLS_AT_ONCE)))

    async def _in_thread(self, call: Callable[[], R]) -> R:
        return await asyncio.wrap_future(_threads.submit(call))
