"""Deletes jobs. Each leaves a tombstone until its objects are surely gone from the store too."""

from collections.abc import Collection, Mapping

import sqlalchemy as sa

from muster.wire.jobs import State
from muster_service.store import retries, search
from muster_service.store.database import Now
from muster_service.store.errors import NoSuchJob, WrongState
from muster_service.store.schema import UNENDED, deletions, dependencies, jobs, requests, sweep_jobs


def delete(connection: sa.Connection, job_id: str) -> list[str]:
    """Delete the job, or a sweep with the jobs that no other sweep has. Return the ids of all that are gone."""
    # With these locks, a new dependant or retry is either seen below or refused.
    locking = sa.select(jobs.c.seq, jobs.c.id, jobs.c.state, jobs.c.owner, jobs.c.kind).with_for_update()
    job = connection.execute(locking.where(jobs.c.id == job_id)).first()
    if job is None:
        raise NoSuchJob(job_id)
    if not State(job.state).ended:
        raise WrongState(f"Job {job_id} is {job.state}; cancel it first")
    doomed = [job]
    if job.kind == "sweep":
        own, sweep = jobs.c.seq.in_(search.jobs_of_sweep(job_id)), jobs.alias()
        others = sa.select(sweep.c.id).join(sweep_jobs, sweep_jobs.c.sweep == sweep.c.seq)
        others = others.where(sweep_jobs.c.job == jobs.c.seq, sweep.c.seq != job.seq).correlate(jobs)
        heir = others.order_by(sweep.c.seq).limit(1).scalar_subquery()
        connection.execute(jobs.update().where(own, jobs.c.parent == job_id, others.exists()).values(parent=heir))
        doomed += connection.execute(locking.where(own, ~others.exists()).order_by(jobs.c.seq))
    ids = {each.seq: each.id for each in doomed}
    _check_is_unneeded(connection, ids, job.owner, {each.kind for each in doomed})
    connection.execute(jobs.delete().where(jobs.c.seq.in_(ids)))
    connection.execute(deletions.insert().values(deleted_at=Now()), [{"id": each} for each in ids.values()])
    return list(ids.values())


def _check_is_unneeded(connection: sa.Connection, ids: Mapping[int, str], owner: str, kinds: Collection[str]) -> None:
    unended = sa.select(jobs.c.id).where(jobs.c.state.in_(UNENDED))
    dependants = unended.add_columns(dependencies.c.parent).join(dependencies, dependencies.c.job == jobs.c.seq)
    for dependant, seq in connection.execute(dependants.where(dependencies.c.parent.in_(ids)).limit(1)):
        raise WrongState(f"Job {dependant} depends on job {ids[seq]} and has not ended")
    sweeps = unended.add_columns(sweep_jobs.c.job).join(sweep_jobs, sweep_jobs.c.sweep == jobs.c.seq)
    for sweep, seq in connection.execute(sweeps.where(sweep_jobs.c.job.in_(ids)).limit(1)):
        raise WrongState(f"Job {ids[seq]} belongs to the sweep {sweep}, which has not ended")
    later = jobs.c.owner == owner, jobs.c.kind.in_(kinds), jobs.c.seq > min(ids), retries.IS_A_RETRY
    for retry, earlier in connection.execute(unended.add_columns(requests.c.earlier_jobs).join(requests).where(*later)):
        for job_id in sorted(set(earlier).intersection(ids.values())):
            raise WrongState(f"Job {retry} resumes from job {job_id} and has not ended; wait for it, or cancel it")


def expired(connection: sa.Connection, retention_s: float) -> list[str]:
    """Return the jobs that have been kept for long enough. A sweep's jobs go with it."""
    is_old, in_a_sweep = jobs.c.finished_at < Now() - retention_s, sa.exists().where(sweep_jobs.c.job == jobs.c.seq)
    return list(connection.scalars(sa.select(jobs.c.id).where(is_old, ~in_a_sweep)))


def pending(connection: sa.Connection) -> dict[str, float]:
    """Return, for each job that has a tombstone, how many seconds ago it was deleted."""
    rows = connection.execute(sa.select(deletions.c.id, (Now() - deletions.c.deleted_at).label("age_s")))
    return {row.id: row.age_s for row in rows}


def forget(connection: sa.Connection, job_id: str) -> None:
    connection.execute(deletions.delete().where(deletions.c.id == job_id))
