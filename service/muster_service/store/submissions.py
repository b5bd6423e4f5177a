"""Adding a job."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sqlalchemy as sa

from muster.wire.base import Params
from muster.wire.jobs import JobInfo, Resources, State
from muster.wire.requests import JobRequest, refusal
from muster_service.store import records, schema
from muster_service.store.database import Now
from muster_service.store.schema import jobs, requests

IN_LINE = "waiting for its turn in the queue"

_ID_LETTERS = "0123456789abcdefghjkmnpqrstvwxyz"


class Idempotency(NamedTuple):
    key: str
    body_sha256: str


@dataclass(frozen=True)
class Submission:
    request: JobRequest[Params]
    resources: Resources
    waiting_reason: str = IN_LINE
    earlier_jobs: list[str] = field(default_factory=list)
    idempotency: Idempotency | None = None


def add(connection: sa.Connection, submission: Submission) -> JobInfo:
    """Queue the job, or give the one that has its idempotency key."""
    if replayed := _replayed(connection, submission.idempotency):
        return replayed
    try:
        with connection.begin_nested():
            return _insert(connection, submission)
    except sa.exc.IntegrityError:
        # A request with the same key has won the race, or a parent was deleted just now.
        return _replayed(connection, submission.idempotency) or _insert(connection, submission)


def rehearse(connection: sa.Connection, submission: Submission) -> JobInfo:
    """The job that `add` would make."""
    row = _job_row(submission, _parents(connection, submission.request))
    row["created_at"] = connection.scalar(sa.select(Now()))
    return records.job_info(dict.fromkeys(jobs.c.keys()) | row | _request_row(submission))


def _replayed(connection: sa.Connection, idempotency: Idempotency | None) -> JobInfo | None:
    if idempotency is None:
        return None
    row = connection.execute(records.WHOLE_JOBS.where(requests.c.idempotency_key == idempotency.key)).mappings().first()
    if row and row["body_sha256"] != idempotency.body_sha256:
        raise refusal("Idempotency-Key", f"was used for another request, which made job {row['id']}")
    return records.job_info(dict(row)) if row else None


def _insert(connection: sa.Connection, submission: Submission) -> JobInfo:
    parents = _parents(connection, submission.request)
    insert = jobs.insert().values(created_at=Now()).returning(jobs)
    job = connection.execute(insert, _job_row(submission, parents)).mappings().one()
    owner, request = {"job": job["seq"]}, _request_row(submission)
    connection.execute(requests.insert(), owner | request)
    if labels := submission.request.labels:
        connection.execute(schema.labels.insert(), [owner | {"key": k, "value": v} for k, v in labels.items()])
    if parents:
        connection.execute(schema.dependencies.insert(), [owner | {"parent": parent.seq} for parent in parents])
    return records.job_info(dict(job) | request)


def _parents(connection: sa.Connection, request: JobRequest[Params]) -> Sequence[Any]:
    ids = request.parents()
    if not ids:
        return []
    found = connection.execute(sa.select(jobs.c.seq, jobs.c.id, jobs.c.state).where(jobs.c.id.in_(ids))).all()
    for job_id in sorted(set(ids) - {parent.id for parent in found}):
        raise refusal("after" if job_id in request.after else "params", f"there is no job {job_id!r:.80}")
    return found


def _job_row(submission: Submission, parents: Sequence[Any]) -> dict[str, Any]:
    awaited = [parent.id for parent in parents if parent.state != State.SUCCEEDED]
    named = ", ".join(awaited[:5]) + (f" and {len(awaited) - 5} more" if len(awaited) > 5 else "")
    return {
        "id": "".join(secrets.choice(_ID_LETTERS) for _ in range(12)),
        "kind": submission.request.kind,
        "state": State.QUEUED,
        "priority": submission.request.priority,
        "shape": submission.resources.model_dump_json(),
        "blocked": bool(awaited),
        "not_before": 0,
        "timeout_s": submission.request.timeout_s,
        "attempt": 0,
        "attempts_left": submission.request.max_attempts,
        "waiting_reason": f"waiting for job {named} to succeed" if awaited else submission.waiting_reason,
    }


def _request_row(submission: Submission) -> dict[str, Any]:
    key, body_sha256 = submission.idempotency or (None, None)
    return {
        # With its defaults written out, so that a later release's defaults do not change a stored job.
        "request": submission.request.model_dump(mode="json"),
        "earlier_jobs": submission.earlier_jobs,
        "idempotency_key": key,
        "body_sha256": body_sha256,
    }
