"""Adds a sweep's jobs, each exactly once, and reads how they stand."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from muster.wire.jobs import JobInfo, State
from muster_service.store import attempts, caps, records, retries, shares, submissions
from muster_service.store.errors import QueueFull
from muster_service.store.schema import UNENDED, UNSUCCESSFUL, jobs, requests, sweep_jobs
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
    running = sa.select(jobs.c.shared_with).where(jobs.c.seq == sweep["seq"], jobs.c.state == State.RUNNING)
    # With this lock, a cancel sees every job or comes first. A stronger one would deadlock with a dependant's submit.
    if not (current := connection.execute(running.with_for_update(key_share=True)).first()):
        return 0, "it has ended"
    made, limits = counts(connection, sweep["seq"]).made, caps.get(connection, sweep["owner"], lock=True)
    earlier_by_request = _earlier(connection, sweep, [child.request_sha256 for child in children])
    for child in (each for each in children if each.position >= made):
        earlier = earlier_by_request.get(child.request_sha256)
        if earlier and earlier.state not in UNSUCCESSFUL:
            job_id, line = earlier.id, f"Took job {earlier.id}, which is {earlier.state} already"
        else:
            try:
                caps.check_queue(connection, limits)
            except QueueFull:
                if _has_work(connection, sweep):
                    cap = f"{limits.owner}'s cap of {limits.queued_jobs:,} queued jobs"
                    return child.position - made, f"waiting for room under {cap}"
            retried = [earlier.id, *earlier.earlier_jobs] if earlier else []
            job_id = submissions.insert(connection, replace(child.submission, earlier_jobs=retried)).id
            line = f"Made job {job_id}" + (f", a retry of {earlier.id}" if earlier else "")
        job = connection.execute(sa.select(jobs.c.seq).where(jobs.c.id == job_id)).scalar_one()
        if current.shared_with:
            shares.put(connection, [job], current.shared_with)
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


def _earlier(connection: sa.Connection, sweep: Mapping[str, Any], hashes: Sequence[str]) -> dict[str, Any]:
    """Return the last job that an earlier try made of each request, or its retry. Each is locked against a delete."""
    if not sweep["earlier_jobs"]:
        return {}
    sweeps = sa.select(jobs.c.seq).where(jobs.c.id.in_(sweep["earlier_jobs"])).correlate(None)
    made = sa.select(sweep_jobs.c.request_sha256, jobs.c.id).select_from(_MEMBERS).order_by(jobs.c.seq)
    same = made.where(sweep_jobs.c.sweep.in_(sweeps), sweep_jobs.c.request_sha256.in_(hashes))
    ids = {row.request_sha256: row.id for row in connection.execute(same)}
    retried = retries.successors(connection, ids.values(), sweep["owner"], {})
    ids = {sha256: retried.get(job_id, job_id) for sha256, job_id in ids.items()}
    query = sa.select(jobs.c.id, jobs.c.state, requests.c.earlier_jobs).join_from(jobs, requests)
    locking = query.where(jobs.c.id.in_(ids.values())).with_for_update(of=jobs, read=True, key_share=True)
    found = {row.id: row for row in connection.execute(locking)}
    return {sha256: found.get(job_id) for sha256, job_id in ids.items()}


def _has_work(connection: sa.Connection, sweep: Mapping[str, Any]) -> bool:
    """Return whether waiting helps. If the whole queue waits for other jobs, the sweep goes on one job at a time."""
    can_start = sa.exists().where(jobs.c.owner == sweep["owner"], jobs.c.state == State.QUEUED, ~jobs.c.blocked)
    own = sa.exists().select_from(_MEMBERS).where(sweep_jobs.c.sweep == sweep["seq"], jobs.c.state.in_(UNENDED))
    return bool(connection.scalar(sa.select(can_start | own)))
