"""The route that submits a job, and the steps that a retry shares with it."""

import asyncio
import hashlib
import json
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Annotated, TypeVar

from fastapi import APIRouter, Header, HTTPException, Request, Response

from muster.wire.access import Scope
from muster.wire.base import Params
from muster.wire.fields import field_at
from muster.wire.jobs import JobInfo, RetriedJob
from muster.wire.kinds.sweep import SweepParams
from muster.wire.requests import JobRequest, parse_job, refusal
from muster.wire.uris import scheme_of
from muster_service.api import bodies, openapi
from muster_service.api.auth import Caller, CurrentCaller
from muster_service.api.backend import NO_NUL, Backend, BackendDep
from muster_service.api.snapshots import snapshot_of
from muster_service.controllers.sweep_requests import packed_snapshots, requests_made_by
from muster_service.gangs.sizing import choose_resources
from muster_service.policy.packing import why_unschedulable
from muster_service.settings import Settings
from muster_service.store import submissions
from muster_service.store.submissions import Idempotency, LostRace, Submission, request_columns
from muster_workers.base import logs
from muster_workers.base.confinement import Confinement, OutOfBounds

T = TypeVar("T")
J = TypeVar("J", bound=JobInfo)

router = APIRouter()

_log = logging.getLogger(__name__)

_SMALL_BYTES = 2**12

_threads = ThreadPoolExecutor(8, "submit")  # asyncio's default threads may all be waiting for a store that is down

IdempotencyKey = Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255, pattern=NO_NUL)]


@router.post("/jobs", status_code=201, openapi_extra=openapi.JOB_BODY, responses={200: {"model": JobInfo}})
async def submit_job(
    http: Request,
    response: Response,
    caller: CurrentCaller,
    backend: BackendDep,
    key: IdempotencyKey = None,
    dry_run: bool = False,
) -> JobInfo:
    """Queue a job. A dry run answers 200 with the job that would be made, and stores nothing."""
    body = await bodies.json_of(http)
    small = int(http.headers.get("Content-Length", _SMALL_BYTES + 1)) <= _SMALL_BYTES
    submission = await submission_of(
        backend, caller, body, caller.owner, confined=not caller.is_admin, small=small, key=key
    )
    if dry_run:
        response.status_code = 200
        return await backend.database.read(submissions.dry_run, submission)
    # A large request would delay its batch, and a batch would lock the rows of uploads in no fixed order.
    if submission.written["request_bytes"] > _SMALL_BYTES or submission.request.uploads():
        return await enqueue(backend, lambda: backend.database.write(submissions.add, submission), response)
    return await enqueue(backend, lambda: backend.add_job(submission), response)


async def submission_of(
    backend: Backend,
    caller: Caller,
    body: object,
    owner: str,
    *,
    confined: bool,
    small: bool = False,
    key: str | None = None,
) -> Submission:
    nodes, limits = await backend.scheduler.nodes(), await backend.get_caps(owner)

    def validate() -> Submission:
        request = parse_job(body)
        if request.params.runs_user_code():
            why = request.params.why_it_runs_code()
            caller.require(Scope.CODE, f"{why}, so this job" if why else "A job that runs a user's code")
        at_most, made = backend.nodes_at_most, requests_made_by(request)
        for each in (request, *made):
            _check_webhook(each, backend.settings)
        for each in made:
            choose_resources(each, at_most or nodes, limits)
        resources = choose_resources(request, at_most or nodes, limits)
        reason = (resources.workers and why_unschedulable(resources, nodes, at_most)) or submissions.IN_LINE
        return Submission(
            request, request_columns(request), resources, owner, confined, reason, [], idempotency_of(key, body)
        )

    # Validating a large request takes seconds, which must block neither the event loop nor a transaction.
    is_quick = small and field_at(body, "kind") != "sweep"
    submission = validate() if is_quick else await in_thread(validate)
    params, confinement = submission.request.params, None
    if confined and params.uris():
        confinement = backend.settings.confinement(owner)
        await in_thread(lambda: _check_paths(params, confinement))
    if "code" in params.uris():
        return replace(submission, code=await in_thread(lambda: snapshot_of(params, confinement).pack()))
    if isinstance(params, SweepParams):
        code = await in_thread(lambda: packed_snapshots(params.requests, lambda own: snapshot_of(own, confinement)))
        return replace(submission, code=code)
    return submission


async def in_thread(function: Callable[[], T]) -> T:
    return await asyncio.wrap_future(_threads.submit(function))


def _check_webhook(request: JobRequest[Params], settings: Settings) -> None:
    """Refuse at once an address that is plainly forbidden. A name is checked when it is called."""
    if not request.notify:
        return
    from muster_workers.net.guard import AddressGuard, BlockedAddress  # aiohttp is slow to import.

    host = request.notify.host
    try:
        AddressGuard(map(str, settings.allow_networks)).require("127.0.0.1" if host == "localhost" else host)
    except BlockedAddress as error:
        raise refusal("notify.url", str(error.strerror)) from None
    except ValueError:
        return


def _check_paths(params: Params, confinement: Confinement) -> None:
    """Refuse a forbidden path at submit. The ranks check again, since they may see other files."""
    for param, uri in params.uris().items():
        try:
            if scheme_of(uri) != "hf":  # a rank asks the hub whether the repository is public
                confinement.check(uri)
        except OutOfBounds as error:
            raise HTTPException(403, f"params.{param.partition(' ')[0]}: {error}") from None


async def enqueue(backend: Backend, add: Callable[[], Awaitable[J]], response: Response) -> J:
    """Call `add` to store the job, wake the scheduler, and return the job."""
    try:
        job = await add()
    except LostRace:
        job = await add()
    backend.scheduler.wake()
    made: list[JobInfo] = [job, *job.dependents] if isinstance(job, RetriedJob) else [job]
    for each in made:
        with logs.about(job_id=each.id, kind=each.kind, owner=each.owner):
            _log.info("Accepted, for %s", each.resources)
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


def idempotency_of(key: str | None, body: object) -> Idempotency | None:
    if key is None:
        return None
    bare = key[1:-1] if len(key) > 2 and key[0] == key[-1] == '"' else key
    return Idempotency(bare, hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest())
