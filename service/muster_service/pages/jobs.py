"""The pages of one job."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any

from fastapi import HTTPException, Query, Request, Response
from fastapi.responses import RedirectResponse

from muster.wire.access import Scope
from muster.wire.jobs import Checkpoint, JobInfo
from muster.wire.kinds import runs_a_program
from muster.wire.kinds.sweep import SweepResult
from muster.wire.limits import FILE_BODY_BYTES
from muster.wire.requests import JobChanges
from muster_service.api import checkpoints, jobs, outputs, samples, status
from muster_service.api.auth import Caller, CurrentCaller, JobId
from muster_service.api.backend import NO_NUL, Backend, BackendDep
from muster_service.gangs.store_outages import WAITING_FOR_STORE
from muster_service.pages.listings import ROWS
from muster_service.pages.rendering import rendered
from muster_service.pages.signing_in import page_router
from muster_service.reports import page
from muster_service.reports.sweep_report import sweep_report
from muster_service.store import changes, records, saved_files
from muster_service.store.search import Filters
from muster_workers.base.blocks import Curves
from muster_workers.base.failures import StorageFailed
from muster_workers.data.curves import curves_at
from muster_workers.storage import Missing

router = page_router()

_SAMPLES = 20
_ARTIFACTS, _ARTIFACTS_ALONE = 100, 1000
_LOG_ROWS = 100
_LOG_CHARACTERS = 50_000


@router.get("/jobs/{id}")
async def job_page(
    job_id: JobId, caller: CurrentCaller, backend: BackendDep, rank: Annotated[str, Query(pattern="^[0-9]{0,4}$")] = ""
) -> Response:
    read = backend.database.read
    job, report = await jobs.job_with_place(job_id, backend), await read(records.artifact, job_id, page.NAME)
    curves, saved = None, list[Checkpoint]()
    if runs_a_program(job.kind) and not (job.waiting_reason or "").startswith(WAITING_FOR_STORE):
        with suppress(StorageFailed):  # The rest of the page needs no store.
            saved = (await checkpoints.checkpoint_list(backend, job_id)).checkpoints
            curves = None if report and job.result else await _curves(backend, job_id)
    return rendered(
        "job.html",
        caller=caller,
        watched=[job_id],
        outage=await status.database_outage(backend),
        job=job,
        is_stopping=await read(records.any_is_stopping, [job_id]),
        parents=await read(records.parents, job_id),
        has_report=report is not None,
        artifacts=await outputs.artifact_page(backend, job_id, _ARTIFACTS),
        curves=curves,
        checkpoints=saved,
        rank=rank,
        log=await read(records.log_tail, job_id, int(rank) if rank else None, _LOG_ROWS, _LOG_CHARACTERS),
        may_change=caller.is_admin or (Scope.SUBMIT in caller.scopes and caller.owner == job.owner),
        **await _of_sweep(backend, job, caller),
    )


async def _of_sweep(backend: Backend, job: JobInfo, caller: Caller) -> dict[str, Any]:
    """Return a sweep's ranking, or until it has one, its newest jobs."""
    if job.kind != "sweep":
        return {}
    if job.result:
        return {"blocks": list(sweep_report(SweepResult.model_validate(job.result), job.params["matrix"]))}
    return {"children": await jobs.list_jobs(backend, Filters(caller.reader, parent=job.id), limit=ROWS)}


async def _curves(backend: Backend, job_id: str) -> Curves | None:
    for _ in range(3):
        stored = await backend.database.read(saved_files.curves_of, job_id)
        with suppress(Missing):  # A newer table has replaced it just now.
            return await asyncio.to_thread(curves_at, backend.storage, stored) if stored else None
    return None


@router.get("/jobs/{id}/samples")
async def samples_page(
    request: Request,
    job_id: JobId,
    caller: CurrentCaller,
    backend: BackendDep,
    wrong: bool = False,
    q: samples.Search = "",
    task: samples.TaskName = "",
    cursor: samples.Cursor = "",
) -> Response:
    found = await samples.list_samples(job_id, backend, wrong, q, task.strip(), _SAMPLES, cursor)
    job = await backend.database.read(records.get, job_id)
    metrics = job.result["metrics"] if job.result else ()
    return rendered(
        "job_samples.html",
        caller=caller,
        watched=[job_id],
        job=job,
        found=found,
        chosen={"wrong": wrong, "q": q, "task": task},
        tasks=sorted({name.partition("/")[0] for name in metrics if "/" in name}),  # from TASK/METRIC
        first=cursor and f"?{request.url.remove_query_params('cursor').query}",
        next=found.next_cursor and f"?{request.url.include_query_params(cursor=found.next_cursor).query}",
    )


@router.get("/jobs/{id}/artifacts")
async def artifacts_page(
    job_id: JobId, caller: CurrentCaller, backend: BackendDep, cursor: Annotated[str, Query(pattern=NO_NUL)] = ""
) -> Response:
    job, found = (
        await backend.database.read(records.get, job_id),
        await outputs.artifact_page(backend, job_id, _ARTIFACTS_ALONE, cursor),
    )
    return rendered("job_artifacts.html", caller=caller, watched=[job_id], job=job, artifacts=found)


@router.get("/jobs/{id}/report")
async def report_page(job_id: JobId, backend: BackendDep, framed: bool = False, save: bool = False) -> Response:
    """Return the report itself. After a redirect to S3, the browser would save it rather than show it."""
    stored = await backend.database.read(records.artifact, job_id, page.NAME)
    if stored is None or stored.size > FILE_BODY_BYTES:
        raise HTTPException(404, f"Job {job_id} has no report that can be shown here")
    html = await asyncio.to_thread(backend.storage.get, stored.key)
    saving = {"Content-Disposition": f'attachment; filename="report-{job_id}.html"'} if save else {}
    return Response(html, headers=outputs.report_headers(framed=framed) | saving, media_type="text/html")


@router.post("/jobs/{id}/cancel")
async def cancel_from_page(job_id: JobId, backend: BackendDep) -> Response:
    await jobs.cancel_job(job_id, backend)
    return RedirectResponse(f"/jobs/{job_id}", 303)


@router.post("/jobs/{id}/pin")
async def pin_from_page(job_id: JobId, backend: BackendDep, pinned: bool = True) -> Response:
    await backend.database.write(changes.apply, job_id, JobChanges(pinned=pinned))
    return RedirectResponse(f"/jobs/{job_id}", 303)


router.get("/jobs/{id}/logs")(outputs.get_logs)
router.get("/jobs/{id}/artifacts/{name:path}")(outputs.get_artifact)
router.get("/jobs/{id}/checkpoints/{name:path}")(checkpoints.get_checkpoint)
