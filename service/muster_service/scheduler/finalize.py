"""Finalizes a job by storing the three files that every job has: its result, its log and its report."""

import asyncio
import json
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from muster.wire.jobs import JobInfo
from muster.wire.kinds import CONTROLLED_KINDS, runs_a_program
from muster.wire.redaction import redact
from muster_service.controllers.runner import controller_of
from muster_service.reports import page
from muster_service.scheduler.collector import Collector
from muster_service.store import attempts, records
from muster_service.store.database import Database, DatabaseUnavailable
from muster_service.store.errors import NoSuchJob
from muster_workers.base import logs
from muster_workers.base.blocks import Block
from muster_workers.base.failures import StorageFailed
from muster_workers.base.messages import Artifacts
from muster_workers.storage import Stored, layout, open_storage

_log = logging.getLogger(__name__)

_NO_ATTEMPT = 0  # no attempt has this number, so one that is merely slow cannot overwrite these files

# Storage calls have their own threads, so that retries against a store that is down do not delay scheduling.
_storage_threads = ThreadPoolExecutor(16, "storage")


async def save(
    store: str, job: JobInfo, attempt: int, log: str, report: Sequence[Block] = (), hide: Callable[[str], str] = redact
) -> Artifacts:
    def put(name: str, content: Callable[[], bytes]) -> Stored:
        return open_storage(store).put(layout.artifact_key(job.id, attempt, name), content())

    def rendered() -> bytes:
        try:
            return page.render(job, report, log, hide)
        except Exception:
            _log.exception("The report of job %s lacks its kind's blocks", job.id)
            return page.render(job, (), log, hide)

    summary = job.result or {"format_version": 1, "state": job.state, "error": job.error and job.error.model_dump()}
    contents = {
        "result.json": lambda: json.dumps(summary, indent=2).encode(),
        "logs.txt": log.encode,
        page.NAME: rendered,
    }
    puts = [asyncio.wrap_future(_storage_threads.submit(put, *each)) for each in contents.items()]
    return dict(zip(contents, await asyncio.gather(*puts), strict=True))


async def keep_finalizing(database: Database, store: str, due: asyncio.Event) -> None:
    """Finalize the jobs that ended without an attempt to do it, such as those cancelled in the queue."""
    while True:
        await due.wait()
        due.clear()
        try:
            while await database.read(attempts.any_to_finalize):
                taken = await database.write(attempts.claim_to_finalize)
                await asyncio.gather(*(_finalize(database, store, job_id, fence) for job_id, fence in taken.items()))
        except DatabaseUnavailable:
            continue


async def _finalize(database: Database, store: str, job_id: str, fence: attempts.Fence) -> None:
    try:
        job, log = await database.read(records.get, job_id), await database.read(records.log_page, job_id)
        report: list[Block] = []
        if runs_a_program(job.kind):
            await (collector := Collector(database, store, job_id, fence)).collect()
            report = await collector.report()
        elif job.kind in CONTROLLED_KINDS and job.result:
            report = await asyncio.to_thread(lambda: list(controller_of(job.kind).report(job)))
        await database.write(attempts.attach, fence, await save(store, job, _NO_ATTEMPT, log.text, report))
    except (NoSuchJob, DatabaseUnavailable):
        pass
    except Exception as error:
        with logs.about(job_id=job_id):
            _log.error(
                "Cannot store its report, and will try again: %s", error, exc_info=not isinstance(error, StorageFailed)
            )
