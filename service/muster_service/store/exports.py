"""The ended jobs that MLflow does not have yet."""

import sqlalchemy as sa

from muster_service.store.database import Now
from muster_service.store.schema import jobs

_IS_DUE = jobs.c.export_due.between(0, Now()) & jobs.c.files_due.is_(None)  # Its curves are complete by then.


def any_is_due(connection: sa.Connection) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(_IS_DUE))))


def claim(connection: sa.Connection, lease_s: float) -> str | None:
    """Take the job that has waited longest, and return its id. No other caller gets it within the lease."""
    due = sa.select(jobs.c.id).where(_IS_DUE).order_by(jobs.c.export_due).limit(1)
    job_id: str | None = connection.scalar(due.with_for_update(skip_locked=True))
    if job_id:
        postpone(connection, job_id, lease_s)
    return job_id


def postpone(connection: sa.Connection, job_id: str, seconds: float) -> None:
    waiting = jobs.update().where(jobs.c.id == job_id, jobs.c.export_due.is_not(None))
    connection.execute(waiting.values(export_due=Now() + seconds))


def finish(connection: sa.Connection, job_id: str) -> None:
    connection.execute(jobs.update().where(jobs.c.id == job_id).values(export_due=None))
