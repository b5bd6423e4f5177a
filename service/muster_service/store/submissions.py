"""Adds a job to the queue."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sqlalchemy as sa

from muster.wire.base import Params
from muster.wire.jobs import JobInfo, Resources, State
from muster.wire.notify import Notification
from muster.wire.redaction import redact_json
from muster.wire.requests import JobRequest, refusal
from muster_service.store import caps, expiry, records, schema, search, shares, uploads, webhooks
from muster_service.store.database import Now
from muster_service.store.ids import new_id
from muster_service.store.schema import UNSUCCESSFUL, jobs, requests

IN_LINE = "waiting for its turn in the queue"

_WITH_KEY = records.WHOLE_JOBS.add_columns(requests.c.body_sha256).where(
    requests.c.idempotency_key == sa.bindparam("key")
)
_INSERT = jobs.insert().values(created_at=Now()).returning(jobs)
_INSERT_REQUEST = requests.insert()


class LostRace(Exception):
    """A request with the same key has won the race, or a parent was deleted just now."""


class Idempotency(NamedTuple):
    key: str
    body_sha256: str


@dataclass(frozen=True)
class Submission:
    request: JobRequest[Params]
    written: dict[str, Any]
    resources: Resources
    owner: str
    confined: bool = True
    """Whether the job may reach only the jobs that its owner may read, and the allowed paths."""
    waiting_reason: str = IN_LINE
    earlier_jobs: list[str] = field(default_factory=list)
    idempotency: Idempotency | None = None
    job_id: str | None = None
    """An id chosen in advance, for when other new jobs must name this one."""
    code: bytes | None = field(default=None, repr=False)
    parent: str | None = None

    @property
    def request_row(self) -> dict[str, Any]:
        return self.written | {
            "code": self.code,
            "confined": self.confined,
            "earlier_jobs": self.earlier_jobs,
            "idempotency_key": self.idempotency and f"{self.owner}:{self.idempotency.key}",
            "body_sha256": self.idempotency and self.idempotency.body_sha256,
        }


def request_columns(request: JobRequest[Params]) -> dict[str, Any]:
    """Return the request's columns. Defaults are written out, so that a later release's cannot change a stored job."""
    whole = request.model_dump(mode="json")
    shown = redact_json(whole)
    return {
        "request": shown,
        "request_bytes": len(json.dumps(shown)),
        "secret_request": None if whole == shown else whole,
    }


def add(connection: sa.Connection, submission: Submission) -> JobInfo:
    """Queue the job, or return the one that has its idempotency key. After `LostRace`, a second try settles it."""
    limits = caps.get(connection, submission.owner, lock=True)
    if replayed := _replayed(connection, submission):
        return replayed
    caps.check_queue(connection, limits)
    try:
        return insert(connection, submission)
    except sa.exc.IntegrityError as error:
        raise LostRace from error


def dry_run(connection: sa.Connection, submission: Submission) -> JobInfo:
    """Return the job that `add` would create, and store nothing. Its uploads need not exist yet."""
    if replayed := _replayed(connection, submission):
        return replayed
    caps.check_queue(connection, caps.get(connection, submission.owner))
    row = _job_row(submission, _parents(connection, submission))
    row["created_at"] = connection.scalar(sa.select(Now()))
    return records.job_info(dict.fromkeys(jobs.c.keys()) | row | submission.request_row)


def _replayed(connection: sa.Connection, submission: Submission) -> JobInfo | None:
    if submission.idempotency is None:
        return None
    row = connection.execute(_WITH_KEY, {"key": submission.request_row["idempotency_key"]}).mappings().first()
    if row and row["body_sha256"] != submission.idempotency.body_sha256:
        raise refusal("Idempotency-Key", f"was used for another request, which made job {row['id']}")
    return records.job_info(dict(row)) if row else None


def insert(connection: sa.Connection, submission: Submission) -> JobInfo:
    """Store the job, whatever its owner's caps."""
    parents = _parents(connection, submission)
    job = connection.execute(_INSERT, _job_row(submission, parents)).mappings().one()
    of_job, request = {"job": job["seq"]}, submission.request_row
    connection.execute(_INSERT_REQUEST, of_job | request)
    search.add_text(connection, job["seq"], request["request"])
    if notify := submission.request.notify:
        webhooks.add(connection, job["id"], notify)
    for sha256 in sorted(set(submission.request.uploads())):
        if not uploads.attach(connection, submission.owner, sha256, job["seq"]):
            raise refusal("params", f"{submission.owner} has no complete upload {sha256}")
    search.add_labels(connection, job["seq"], submission.request.labels)
    if parents:
        rows = [of_job | {"parent": each.seq, "needs_success": _must_succeed(each, submission)} for each in parents]
        connection.execute(schema.dependencies.insert(), rows)
    return records.job_info(dict(job) | request)


def _parents(connection: sa.Connection, submission: Submission) -> Sequence[Any]:
    request = submission.request
    if not (ids := request.parents()):
        return []
    query = sa.select(jobs.c.seq, jobs.c.id, jobs.c.state, jobs.c.attempt).where(jobs.c.id.in_(ids))
    found = connection.execute(
        query.where(shares.is_readable(submission.owner)) if submission.confined else query
    ).all()
    for job_id in sorted(set(ids) - {parent.id for parent in found}):
        why = expiry.why_gone(connection, job_id, submission.owner if submission.confined else None)
        message = ". ".join(filter(None, [f"there is no job {job_id!r:.80}", why]))
        raise refusal("after" if job_id in request.after else "params", message)
    return found


def _must_succeed(parent: Any, submission: Submission) -> bool:
    """Return False for a job that has run and ended, and of which only checkpoints are wanted."""
    request = submission.request
    if parent.id not in request.after and not request.params.named_jobs().get(parent.id, True):
        return False
    return not (parent.state in UNSUCCESSFUL and parent.attempt and parent.id in request.checkpoint_sources())


def _job_row(submission: Submission, parents: Sequence[Any]) -> dict[str, Any]:
    awaited = [parent.id for parent in parents if parent.state != State.SUCCEEDED and _must_succeed(parent, submission)]
    named = ", ".join(awaited[:5]) + (f" and {len(awaited) - 5} more" if len(awaited) > 5 else "")
    return {
        "id": submission.job_id or new_id(),
        "owner": submission.owner,
        "kind": submission.request.kind,
        "name": submission.written["request"]["name"],
        "state": State.QUEUED,
        "priority": submission.request.priority,
        "preemptible": submission.request.preemptible,
        "shape": submission.resources.model_dump_json(),
        "blocked": bool(awaited),
        "not_before": 0,
        "timeout_s": submission.request.timeout_s,
        **dict.fromkeys(["attempt", "preemptions", "artifact_bytes", "checkpoint_bytes"], 0),
        "pinned": False,
        "parent": submission.parent,
        "notification": Notification().model_dump() if submission.request.notify else None,
        "end_is_indexed": False,
        "attempts_left": submission.request.max_attempts,
        "waiting_reason": f"waiting for job {named} to succeed" if awaited else submission.waiting_reason,
    }
