"""Who may read a job besides its owner."""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from muster_service.store.errors import NoSuchJob, WrongState
from muster_service.store.schema import jobs, shares

EVERYBODY = "*"


def is_readable(
    reader: str | sa.ColumnElement[str],
    job: sa.ColumnElement[int] = jobs.c.seq,
    owner: sa.ColumnElement[str] = jobs.c.owner,
) -> sa.ColumnElement[bool]:
    """Return the condition that a job is the reader's own, or is shared with them."""
    return (owner == reader) | sa.exists().where(
        shares.c.job == job, (shares.c.reader == reader) | (shares.c.reader == EVERYBODY)
    )


def owner_of(connection: sa.Connection, job_id: str, reader: str) -> str:
    """Return the job's owner. A job that the reader may not read looks like a missing one."""
    owner: str | None = connection.scalar(sa.select(jobs.c.owner).where(jobs.c.id == job_id, is_readable(reader)))
    if owner is None:
        raise NoSuchJob(job_id)
    return owner


def check_still_shared(connection: sa.Connection, job_ids: Collection[str], reader: str) -> None:
    """Refuse to begin work on a job that was shared at the submit, and no longer is."""
    for job_id in connection.scalars(sa.select(jobs.c.id).where(jobs.c.id.in_(job_ids), ~is_readable(reader)).limit(1)):
        raise WrongState(f"Job {job_id} is no longer shared with {reader}")


def put(connection: sa.Connection, seqs: Sequence[int], readers: Collection[str]) -> None:
    """Share these jobs with just these owners."""
    listed = sorted(set(readers))
    connection.execute(jobs.update().where(jobs.c.seq.in_(seqs)).values(shared_with=listed or None))
    connection.execute(shares.delete().where(shares.c.job.in_(seqs)))
    if rows := [{"job": seq, "reader": reader} for seq in seqs for reader in listed]:
        connection.execute(shares.insert(), rows)
