"""Ends jobs, and in the same transaction does all that follows from an end."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from muster.wire.jobs import JobInfo, State
from muster_service.store import counters, records, scores, search, usage, webhooks
from muster_service.store.database import Now
from muster_service.store.schema import UNENDED, jobs, requests

_ATTEMPT_GRACE_S = 30
_INDEXED_AT_ONCE = 100

_ENDING = {
    "finished_at": Now(),
    "export_due": Now(),
    # A running job's own attempt gets time to finalize it first, since it has the last lines of the log.
    "files_due": sa.case((jobs.c.scheduler.is_(None), Now()), else_=Now() + _ATTEMPT_GRACE_S),
    "end_is_indexed": sa.case((jobs.c.end_is_indexed.is_not(None), sa.true())),
    **dict.fromkeys(["waiting_reason", "ranks", "scheduler", "lease_until", "deadline"]),
}
_REQUEST = sa.select(requests.c.request).where(requests.c.job == sa.bindparam("job"))
_NOT_INDEXED = sa.union_all(
    sa.select(jobs.c.seq).where(jobs.c.end_is_indexed.is_(None)),
    sa.select(jobs.c.seq).where(jobs.c.end_is_indexed == sa.false(), jobs.c.finished_at > 0),
).limit(_INDEXED_AT_ONCE)


def end(
    connection: sa.Connection, where: sa.ColumnElement[bool], state: State, artifact_bytes: int = 0, **values: Any
) -> bool:
    """End the matching jobs, and return whether there were any. Every change to a final state goes through here."""
    values |= {"artifact_bytes": artifact_bytes} if artifact_bytes else {}
    ending = jobs.update().where(where).values(_ENDING | {"state": state} | values)
    ended = [dict(job) for job in connection.execute(ending.returning(jobs)).mappings()]
    counters.count_endings(connection, ended, artifact_bytes)
    for job in ended:
        if job["end_is_indexed"]:
            _index_end(connection, job)
        if job["kind"] == "sweep":
            own = sa.select(jobs.c.seq).where(
                jobs.c.seq.in_(search.jobs_of_sweep(job["id"])), jobs.c.state.in_(UNENDED)
            )
            _cancel(connection, jobs.c.seq.in_(connection.scalars(own.order_by(jobs.c.seq).with_for_update()).all()))
    return bool(ended)


def cancel(connection: sa.Connection, job_id: str) -> JobInfo:
    """Cancel the job. A running attempt finds out at its next heartbeat, which no longer passes the fence."""
    _cancel(connection, jobs.c.id == job_id)
    return records.get(connection, job_id)


def any_to_index(connection: sa.Connection) -> bool:
    return connection.scalar(_NOT_INDEXED) is not None


def index_earlier_jobs(connection: sa.Connection) -> None:
    """Index some of the jobs that an earlier release has added or ended. It may still be running beside this one."""
    locked = sa.select(jobs).where(jobs.c.seq.in_(connection.scalars(_NOT_INDEXED).all())).order_by(jobs.c.seq)
    for job in connection.execute(locked.with_for_update()).mappings().all():
        if job["end_is_indexed"] is None:
            search.add_text(connection, job["seq"], connection.scalar(_REQUEST, {"job": job["seq"]}))
        has_ended, row = State(job["state"]).ended, jobs.update().where(jobs.c.seq == job["seq"])
        if not job["end_is_indexed"]:
            connection.execute(row.values(end_is_indexed=has_ended, export_due=job["finished_at"]))
            if has_ended:
                usage.add_earlier_job(connection, job)
                _index_end(connection, dict(job))


def _cancel(connection: sa.Connection, where: sa.ColumnElement[bool]) -> None:
    end(connection, where & jobs.c.state.in_(UNENDED), State.CANCELLED, lease_until=jobs.c.lease_until)


def _index_end(connection: sa.Connection, job: Mapping[str, Any]) -> None:
    if job["kind"] == "evaluate" and job["result"]:
        scores.add(connection, job)
    if job["notification"]:
        webhooks.make_due(connection, records.get(connection, job["id"]))
