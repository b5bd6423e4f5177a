"""The route that retries an ended job as a new one."""

import json
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from muster.errors import BadRequest
from muster.wire.jobs import RetriedJob
from muster.wire.kinds import CONTROLLED_KINDS
from muster.wire.requests import ResourceRequest, RetryRequest, parse, parse_job, refusal, with_jobs_replaced
from muster_service.api import bodies, openapi
from muster_service.api.auth import Caller, CurrentCaller, JobId
from muster_service.api.backend import Backend, BackendDep
from muster_service.api.submitting import IdempotencyKey, enqueue, idempotency_of, in_thread, submission_of
from muster_service.store import queue, retries
from muster_service.store.ids import new_id
from muster_service.store.submissions import Submission

router = APIRouter()


@router.post("/jobs/{id}/retry", status_code=201, openapi_extra=openapi.RETRY_BODY)
async def retry_job(
    job_id: JobId,
    http: Request,
    response: Response,
    caller: CurrentCaller,
    backend: BackendDep,
    key: IdempotencyKey = None,
) -> RetriedJob:
    """Queue a new job, for the same owner, that reuses the ended job's finished work.

    Where the old job waited for one that failed or was cancelled, the new one waits for that job's newest retry.
    """
    body = await bodies.json_of(http) or {}
    asked, database, owner = parse(RetryRequest, body), backend.database, caller.reader
    await _settle_dependents(backend)
    old_jobs = await database.read(retries.jobs_to_retry, job_id, owner, dependents=asked.dependents)
    requests = list(map(_request_of, old_jobs))
    if asked.resources:
        requests[0]["resources"] = _resized(requests[0]["resources"], asked.resources)
    parents = await in_thread(lambda: {parent for request in requests for parent in parse_job(request).parents()})
    new_ids = {retries.origin(old["id"], old["earlier_jobs"]): new_id() for old in old_jobs}
    successors = await database.read(retries.successors, parents, owner, new_ids)
    made = []
    for old, request, retry_id in zip(old_jobs, requests, new_ids.values(), strict=True):
        following = (
            with_jobs_replaced(request, lambda parent: successors.get(parent, parent)) if successors else request
        )
        submission = await _submission(backend, caller, old, following, is_dependent=old is not old_jobs[0])
        made.append(replace(submission, job_id=retry_id, earlier_jobs=[old["id"], *old["earlier_jobs"]]))
    first = replace(made[0], idempotency=idempotency_of(key, [job_id, body]))
    return await enqueue(backend, lambda: database.write(retries.add, first, made[1:]), response)


async def _settle_dependents(backend: Backend) -> None:
    """Fail the jobs whose parents have failed. Just after a cancel, the scheduler may not have done so yet."""
    while await backend.database.read(queue.has_dependants_to_settle):
        await backend.database.write(queue.settle_dependants)
        backend.scheduler.announce_ending()
        backend.scheduler.wake()


def _request_of(old: dict[str, Any]) -> dict[str, Any]:
    # A job that ran had its parents succeed, and they may have been deleted since.
    after = [] if old["attempt"] else old["request"]["after"]
    is_controlled = old["kind"] in CONTROLLED_KINDS  # A sweep's resources are those of its jobs.
    resources = dict(old["request"]["resources"] or {}) if is_controlled else json.loads(old["shape"])
    return {**old["request"], "resources": resources, "after": after}


def _resized(old: dict[str, Any], asked: ResourceRequest) -> dict[str, Any]:
    if asked.workers and old.get("min_workers"):
        old = old | {"min_workers": min(old["min_workers"], asked.workers)}
    return old | asked.model_dump(exclude_none=True)


async def _submission(
    backend: Backend, caller: Caller, old: dict[str, Any], request: dict[str, Any], *, is_dependent: bool
) -> Submission:
    # An admin's retry of somebody's job must not give it the admin's access to paths and jobs.
    confined = old["confined"] or not caller.is_admin
    try:
        return await submission_of(backend, caller, request, old["owner"], confined=confined)
    except (BadRequest, HTTPException) as error:
        if not is_dependent:
            raise
        which = f"job {old['id']} cannot be retried, so none was"
        if isinstance(error, HTTPException):
            raise HTTPException(error.status_code, f"dependents: {which}. {error.detail}") from None
        raise refusal("dependents", f"{which}. {error}") from None
