"""The routes that make a job."""

import hashlib
import json
from typing import Annotated, Any

from fastapi import APIRouter, Header, HTTPException, Request, Response

from muster.wire.base import Params
from muster.wire.jobs import JobInfo, State
from muster.wire.requests import JobRequest, RetryRequest, parse, parse_job, refusal
from muster_service.api import openapi
from muster_service.api.backend import Backend, JobId, Uses
from muster_service.api.sizing import choose_resources
from muster_service.store import records, submissions
from muster_service.store.errors import WrongState
from muster_service.store.submissions import Idempotency, Submission
from muster_workers.gang.packing import misfit

router = APIRouter()

_LARGEST_BODY = 16 * 2**20

Key = Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)]


@router.post("/jobs", status_code=201, openapi_extra=openapi.JOB_BODY)
async def submit(http: Request, response: Response, backend: Uses, key: Key = None, dry_run: bool = False) -> JobInfo:
    """Queue a job. A dry run answers 200 with the job that would be made, and stores nothing."""
    body = await _json_body(http)
    submission = await _submission(backend, parse_job(body), [], _idempotency(key, body))
    if dry_run:
        response.status_code = 200
        return await backend.database.read(submissions.rehearse, submission)
    return await _queue(backend, submission, response)


@router.post("/jobs/{id}/retry", status_code=201, openapi_extra=openapi.RETRY_BODY)
async def retry(job_id: JobId, http: Request, response: Response, backend: Uses, key: Key = None) -> JobInfo:
    """Queue a new job that reuses the ended one's finished work."""
    body = await _json_body(http) or {}
    changes = parse(RetryRequest, body).resources
    old = await backend.database.read(records.row_of, job_id)
    if not State(old["state"]).ended:
        raise WrongState(f"Job {job_id} is {old['state']}; only one that has ended can be retried")
    request = old["request"] | {
        "resources": json.loads(old["shape"]) | (changes.model_dump(exclude_none=True) if changes else {}),
        "after": [] if old["attempt"] else old["request"]["after"],  # met already, and perhaps deleted since
    }
    lineage = [job_id, *old["earlier_jobs"]]
    submission = await _submission(backend, parse_job(request), lineage, _idempotency(key, [job_id, body]))
    return await _queue(backend, submission, response)


async def _submission(
    backend: Backend, request: JobRequest[Params], earlier_jobs: list[str], idempotency: Idempotency | None
) -> Submission:
    nodes = await backend.scheduler.nodes()
    resources = choose_resources(request.params, request.resources, nodes)
    return Submission(request, resources, misfit(resources, nodes) or submissions.IN_LINE, earlier_jobs, idempotency)


async def _queue(backend: Backend, submission: Submission, response: Response) -> JobInfo:
    job = await backend.database.write(submissions.add, submission)
    backend.scheduler.wake()
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


def _idempotency(key: str | None, body: object) -> Idempotency | None:
    if key is None:
        return None
    bare = key[1:-1] if len(key) > 2 and key[0] == key[-1] == '"' else key
    return Idempotency(bare, hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest())


async def _json_body(http: Request) -> Any:
    """Whatever its Content-Type, since `curl -d` sends the wrong one. None if it is empty."""
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > _LARGEST_BODY:
            raise HTTPException(413, f"The body is over {_LARGEST_BODY >> 20} MiB; put long lists in a manifest")
    try:
        return json.loads(body) if body.strip() else None
    except (ValueError, RecursionError) as error:
        raise refusal("body", f"is not valid JSON ({error})") from None
