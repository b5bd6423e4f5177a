"""Finds the jobs that a retry includes, and the jobs that the new ones wait for.

A job, its retries and their retries have one origin: the id of the job that was first submitted.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import Any

import sqlalchemy as sa

from muster.wire import limits
from muster.wire.jobs import RetriedJob, State
from muster.wire.requests import refusal
from muster_service.store import caps, records, submissions
from muster_service.store.errors import NoSuchJob, WrongState
from muster_service.store.schema import UNSUCCESSFUL, dependencies, jobs, requests
from muster_service.store.submissions import Submission

_JOBS = sa.select(jobs.c.seq, jobs.c.id, jobs.c.state, requests.c.earlier_jobs).join_from(jobs, requests)
IS_A_RETRY = sa.cast(requests.c.earlier_jobs, sa.Text) != "[]"
_NEVER_RAN = jobs.c.state.in_(UNSUCCESSFUL) & (jobs.c.attempt == 0)


def origin(job_id: str, earlier_jobs: Sequence[str]) -> str:
    return earlier_jobs[-1] if earlier_jobs else job_id


def jobs_to_retry(
    connection: sa.Connection, job_id: str, owner: str | None, *, dependents: bool
) -> list[dict[str, Any]]:
    """Return the job as it was sent, followed by the `dependents` that it stopped. With `owner`, only theirs count."""
    job = records.as_sent(connection, job_id)
    if not State(job["state"]).ended:
        raise WrongState(f"Job {job_id} is {job['state']}; only one that has ended can be retried")
    stopped = _stopped_by(connection, [job_id, *job["earlier_jobs"]], owner) if dependents else []
    return [job, *(records.as_sent(connection, each) for each in stopped)]


def successors(
    connection: sa.Connection, parent_ids: Collection[str], owner: str | None, planned: Mapping[str, str]
) -> dict[str, str]:
    """Map each parent that failed, was cancelled or is deleted to the retry that takes its place, if it has one.

    That is the id in `planned` for its origin, or else its newest retry, where one that may succeed goes first.
    """
    known = {job.id: job for job in connection.execute(_of(owner).where(jobs.c.id.in_(parent_ids)))}
    lost = {job.id: (origin(job.id, job.earlier_jobs), job.seq) for job in known.values() if job.state in UNSUCCESSFUL}
    lost |= {job_id: (job_id, 0) for job_id in parent_ids if job_id not in known}
    if not lost:
        return {}
    retries = _retries_by_origin(connection, owner, min(seq for _, seq in lost.values()))
    found = {}
    for parent_id, (first, seq) in lost.items():
        later = [retry for retry in retries[first] if retry.seq > seq]
        if first in planned:
            found[parent_id] = planned[first]
        elif later:
            found[parent_id] = max(later, key=lambda retry: (retry.state not in UNSUCCESSFUL, retry.seq)).id
    return found


def add(connection: sa.Connection, first: Submission, dependents: Sequence[Submission]) -> RetriedJob:
    """Queue all the retries or none. A replay of the first one's idempotency key returns the same jobs again."""
    for owner in sorted({each.owner for each in (first, *dependents)}):  # in the order in which batches lock them
        caps.get(connection, owner, lock=True)
    job = submissions.add(connection, first)
    of_job = requests.c.job == sa.select(jobs.c.seq).where(jobs.c.id == job.id).scalar_subquery()
    if job.id == first.job_id:
        for each in (first, *dependents):
            _keep_earlier_jobs(connection, each)
        if ids := [submissions.add(connection, each).id for each in dependents]:
            connection.execute(requests.update().where(of_job).values(dependents=ids))
    else:
        ids = connection.scalar(sa.select(requests.c.dependents).where(of_job)) or []
    rows = connection.execute(records.WHOLE_JOBS.where(jobs.c.id.in_(ids)).order_by(jobs.c.seq)).mappings()
    return RetriedJob(**dict(job), dependents=[records.job_info(dict(row)) for row in rows])


def _keep_earlier_jobs(connection: sa.Connection, retry: Submission) -> None:
    """Lock the jobs that the retry resumes from, so that a delete either came first or will see the retry."""
    earlier = sa.select(jobs.c.id).where(jobs.c.id.in_(retry.earlier_jobs)).with_for_update(read=True, key_share=True)
    if retry.earlier_jobs[0] not in connection.scalars(earlier).all():
        raise NoSuchJob(retry.earlier_jobs[0])


def _stopped_by(connection: sa.Connection, job_ids: Sequence[str], owner: str | None) -> list[str]:
    """Return the jobs that ended while they waited for these, directly or not, and have no retry. Parents go first."""
    level = connection.execute(_JOBS.where(jobs.c.id.in_(job_ids), jobs.c.state.in_(UNSUCCESSFUL))).all()
    origins = {job.seq: origin(job.id, job.earlier_jobs) for job in level}
    children = _of(owner).add_columns(dependencies.c.parent).join(dependencies, dependencies.c.job == jobs.c.seq)
    stopped, order = [], TopologicalSorter[str]()
    while level:
        parents, level = [job.seq for job in level], []
        for child in connection.execute(children.where(_NEVER_RAN, dependencies.c.parent.in_(parents))):
            if child.seq not in origins:
                origins[child.seq] = origin(child.id, child.earlier_jobs)
                level.append(child)
            order.add(origins[child.seq], origins[child.parent])
        stopped += level
        if len({origins[job.seq] for job in stopped}) > limits.PIPELINE_JOBS:
            raise refusal("dependents", f"they are over the limit of {limits.PIPELINE_JOBS:,}; retry them one by one")
    if not stopped:
        return []
    retries = _retries_by_origin(connection, owner, min(job.seq for job in stopped))
    newest = {
        origins[job.seq]: job.id for job in stopped if all(retry.seq <= job.seq for retry in retries[origins[job.seq]])
    }
    return [newest[each] for each in order.static_order() if each in newest]


def _retries_by_origin(connection: sa.Connection, owner: str | None, after_seq: int) -> defaultdict[str, list[Any]]:
    retries = defaultdict[str, list[Any]](list)
    for retry in connection.execute(_of(owner).where(jobs.c.seq > after_seq, IS_A_RETRY)):
        retries[origin(retry.id, retry.earlier_jobs)].append(retry)
    return retries


def _of(owner: str | None) -> sa.Select[*tuple[Any, ...]]:
    return _JOBS if owner is None else _JOBS.where(jobs.c.owner == owner)
