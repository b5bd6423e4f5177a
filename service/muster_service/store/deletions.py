"""Deletes jobs.

Each leaves a record of why it is gone, and a tombstone until its objects are surely gone from the store too.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from muster.wire.jobs import DeletedJob, State
from muster_service.store import expiry, retries, search, usage
from muster_service.store.database import Now
from muster_service.store.errors import NoSuchJob, WrongState
from muster_service.store.schema import UNENDED, deletions, dependencies, jobs, removed_jobs, requests, sweep_jobs

_FACTS = (jobs.c[name] for name in ("seq", "id", "state", "owner", "kind", "name", "shared_with", "created_at"))
_JOBS = sa.select(*_FACTS, usage.STORED_BYTES.label("stored_bytes"))


class Order(NamedTuple):
    cause: str = "deleted"
    """What the job's URL will say, after "It was"."""
    reader: str | None = None
    """The only owner whose jobs a refusal may name, or None for all."""
    spares_pinned: bool = False
    dry_run: bool = False


def delete(connection: sa.Connection, job_id: str, order: Order = Order()) -> list[DeletedJob]:  # noqa: B008 (immutable)
    """Delete the job, or a sweep with its jobs but those that are pinned or in another sweep. Return all that go."""
    # With these locks, a new dependant, retry or pin is either seen below or refused.
    locking = _JOBS.with_for_update()
    job = connection.execute(locking.where(jobs.c.id == job_id)).first()
    if job is None:
        raise NoSuchJob(job_id)
    if not State(job.state).ended:
        raise WrongState(f"Job {job_id} is {job.state}; cancel it first")
    pinned = sa.select(jobs.c.seq).where(jobs.c.seq == job.seq, jobs.c.pinned | expiry.IS_IN_A_PINNED_SWEEP)
    if order.spares_pinned and connection.scalar(pinned):
        raise WrongState(f"Job {job_id} is pinned, or its sweep is")
    doomed = [job]
    if job.kind == "sweep":
        own, sweep = jobs.c.seq.in_(search.jobs_of_sweep(job_id)), jobs.alias()
        others = sa.select(sweep.c.id).join(sweep_jobs, sweep_jobs.c.sweep == sweep.c.seq)
        others = others.where(sweep_jobs.c.job == jobs.c.seq, sweep.c.seq != job.seq).correlate(jobs)
        doomed += connection.execute(locking.where(own, ~others.exists(), ~jobs.c.pinned).order_by(jobs.c.seq))
        if not order.dry_run:
            heir = others.order_by(sweep.c.seq).limit(1).scalar_subquery()
            connection.execute(jobs.update().where(own, jobs.c.parent == job_id).values(parent=heir))
    ids = {each.seq: each.id for each in doomed}
    _check_is_unneeded(connection, ids, job.owner, {each.kind for each in doomed}, order.reader)
    if not order.dry_run:
        _remove(connection, doomed, order.cause)
    return [DeletedJob(**each._asdict()) for each in doomed]


def pending(connection: sa.Connection) -> dict[str, float]:
    """Return, for each job that has a tombstone, how many seconds ago it was deleted."""
    rows = connection.execute(sa.select(deletions.c.id, (Now() - deletions.c.deleted_at).label("age_s")))
    return {row.id: row.age_s for row in rows}


def forget(connection: sa.Connection, job_id: str) -> None:
    connection.execute(deletions.delete().where(deletions.c.id == job_id))


def _remove(connection: sa.Connection, doomed: Sequence[Any], cause: str) -> None:
    connection.execute(jobs.delete().where(jobs.c.seq.in_([each.seq for each in doomed])))
    connection.execute(deletions.insert().values(deleted_at=Now()), [{"id": each.id} for each in doomed])
    facts = ("id", "owner", "shared_with", "stored_bytes", "created_at")
    rows = [{name: getattr(each, name) for name in facts} for each in doomed]
    connection.execute(removed_jobs.insert().values(removed_at=Now(), cause=cause), rows)


def _check_is_unneeded(
    connection: sa.Connection, ids: Mapping[int, str], owner: str, kinds: Collection[str], reader: str | None
) -> None:
    unended = sa.select(jobs.c.id).where(jobs.c.state.in_(UNENDED))
    dependants = unended.add_columns(jobs.c.owner, dependencies.c.parent)
    dependants = dependants.join(dependencies, dependencies.c.job == jobs.c.seq)
    for dependant, whose, seq in connection.execute(dependants.where(dependencies.c.parent.in_(ids)).limit(1)):
        which = f"Job {dependant}" if reader in (None, whose) else "Another owner's job"
        raise WrongState(f"{which} depends on job {ids[seq]} and has not ended")
    sweeps = unended.add_columns(sweep_jobs.c.job).join(sweep_jobs, sweep_jobs.c.sweep == jobs.c.seq)
    for sweep, seq in connection.execute(sweeps.where(sweep_jobs.c.job.in_(ids)).limit(1)):
        raise WrongState(f"Job {ids[seq]} belongs to the sweep {sweep}, which has not ended")
    later = jobs.c.owner == owner, jobs.c.kind.in_(kinds), jobs.c.seq > min(ids), retries.IS_A_RETRY
    for retry, earlier in connection.execute(unended.add_columns(requests.c.earlier_jobs).join(requests).where(*later)):
        for job_id in sorted(set(earlier).intersection(ids.values())):
            raise WrongState(f"Job {retry} resumes from job {job_id} and has not ended; wait for it, or cancel it")
