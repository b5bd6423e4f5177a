"""Adds a sweep's jobs, each exactly once, and reads how they stand."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from muster.wire.jobs import JobInfo, State
from muster_service.store import attempts, caps, records, submissions
from muster_service.store.errors import QueueFull
from muster_service.store.schema import UNENDED, jobs, requests, sweep_jobs
from muster_service.store.submissions import Submission

_MEMBERS = sweep_jobs.join(jobs, jobs.c.seq == sweep_jobs.c.job)
_BY_STATE = (
    sa.select(jobs.c.state, sa.func.count())
    .select_from(_MEMBERS)
    .where(sweep_jobs.c.sweep == sa.bindparam("sweep"))
    .group_by(jobs.c.state)
)


class Child(NamedTuple):
    position: int
    request_sha256: str
    """By this a retry of the sweep knows the job again."""
    submission: Submission


class Counts(NamedTuple):
    made: int
    ended: int


def counts(connection: sa.Connection, sweep: int) -> Counts:
    by_state = {State(state): count for state, count in connection.execute(_BY_STATE, {"sweep": sweep})}
    return Counts(sum(by_state.values()), sum(count for state, count in by_state.items() if state.ended))


def add(connection: sa.Connection, sweep: Mapping[str, Any], children: Sequence[Child]) -> tuple[int, str | None]:
    """Add those of the consecutive children that the sweep lacks. Return how many, and why no more if that is so."""
    running = sa.select(jobs.c.seq).where(jobs.c.seq == sweep["seq"], jobs.c.state == State.RUNNING)
    if not connection.scalar(running.with_for_update()):  # With this lock, a cancel sees every job or comes first.
        return 0, "it has ended"
    made, limits = counts(connection, sweep["seq"]).made, caps.get(connection, sweep["owner"], lock=True)
    for child in (each for each in children if each.position >= made):
        earlier = _earlier(connection, sweep["earlier_jobs"], child.request_sha256)
        if earlier and earlier.state == State.SUCCEEDED:
            job_id, line = earlier.id, f"Job {earlier.id} has succeeded already"
        else:
            try:
                caps.check_queue(connection, limits)
            except QueueFull:
                if _has_work(connection, sweep["owner"]):
                    cap = f"{limits.owner}'s cap of {limits.queued_jobs:,} queued jobs"
                    return child.position - made, f"waiting for room under {cap}"
            retried = [earlier.id, *earlier.earlier_jobs] if earlier else []
            job_id = submissions.insert(connection, replace(child.submission, earlier_jobs=retried)).id
            line = f"Made job {job_id}" + (f", a retry of {earlier.id}" if earlier else "")
        job = sa.select(jobs.c.seq).where(jobs.c.id == job_id).scalar_subquery()
        own = {"sweep": sweep["seq"], "position": child.position, "request_sha256": child.request_sha256}
        connection.execute(sweep_jobs.insert().values(job=job, **own))
        name = child.submission.written["request"]["name"]
        attempts.insert_logs(connection, attempts.Fence(sweep["seq"], 1), [(0, f"{line}: {name}\n")])
    return max(children[-1].position + 1 - made, 0), None


def children(connection: sa.Connection, sweep: int, positions: range) -> list[JobInfo]:
    own = records.WHOLE_JOBS.join(sweep_jobs, sweep_jobs.c.job == jobs.c.seq).where(sweep_jobs.c.sweep == sweep)
    wanted = own.where(sweep_jobs.c.position.between(positions.start, positions.stop - 1))
    return [
        records.job_info(dict(row)) for row in connection.execute(wanted.order_by(sweep_jobs.c.position)).mappings()
    ]


def code_of(connection: sa.Connection, sweep: int) -> bytes | None:
    code: bytes | None = connection.scalar(sa.select(requests.c.code).where(requests.c.job == sweep))
    return code


def _earlier(connection: sa.Connection, sweep_ids: Sequence[str], request_sha256: str) -> Any:
    """Return the newest job that these sweeps made of the request, and lock it against a delete."""
    if not sweep_ids:
        return None
    sweeps = sa.select(jobs.c.seq).where(jobs.c.id.in_(sweep_ids)).correlate(None)
    same = sa.select(sweep_jobs.c.job).where(
        sweep_jobs.c.sweep.in_(sweeps), sweep_jobs.c.request_sha256 == request_sha256
    )
    query = sa.select(jobs.c.id, jobs.c.state, requests.c.earlier_jobs).join_from(jobs, requests)
    newest = query.where(jobs.c.seq.in_(same)).order_by(jobs.c.seq.desc()).limit(1)
    return connection.execute(newest.with_for_update(of=jobs, read=True, key_share=True)).first()


def _has_work(connection: sa.Connection, owner: str) -> bool:
    """Return whether the owner's queue can move. If all of it waits for a sweep, that must go on, one job at a time."""
    can_move = jobs.c.owner == owner, jobs.c.state.in_(UNENDED), ~jobs.c.blocked, jobs.c.kind != "sweep"
    return bool(connection.scalar(sa.select(sa.exists().where(*can_move))))
