"""When retention may remove a job, and why one is gone."""

from datetime import UTC, datetime

import sqlalchemy as sa

from muster_service.store import shares
from muster_service.store.database import Now
from muster_service.store.schema import clusters, jobs, removed_jobs, sweep_jobs

_sweep = jobs.alias("its_sweep")
_SWEEPS = (
    sa.select(_sweep.c.seq)
    .join(sweep_jobs, sweep_jobs.c.sweep == _sweep.c.seq)
    .where(sweep_jobs.c.job == jobs.c.seq)
    .correlate(jobs)
)
IS_IN_A_PINNED_SWEEP = _SWEEPS.where(_sweep.c.pinned).exists()

# Any live scheduler may remove a job, so the shortest retention counts.
_RETENTION_S = sa.select(sa.func.min(clusters.c.retention_s)).where(clusters.c.alive_until > Now()).scalar_subquery()
_LAST_SWEEPS_END = _SWEEPS.with_only_columns(sa.func.max(_sweep.c.finished_at)).scalar_subquery()
_STAYS = jobs.c.pinned | _SWEEPS.where(_sweep.c.pinned | _sweep.c.finished_at.is_(None)).exists()
EXPIRES_AT = sa.case(
    (_STAYS, sa.null()), else_=sa.func.coalesce(_LAST_SWEEPS_END, jobs.c.finished_at) + _RETENTION_S
).label("expires_at")


def expired(connection: sa.Connection, retention_s: float) -> list[str]:
    """Return the jobs that have been kept for long enough. A sweep's jobs go with it."""
    is_old = jobs.c.finished_at < Now() - retention_s
    return list(connection.scalars(sa.select(jobs.c.id).where(is_old, ~jobs.c.pinned, ~_SWEEPS.exists())))


def why_gone(connection: sa.Connection, job_id: str, reader: str | None) -> str | None:
    """Return a sentence on what has removed the job, if this owner could read it. None stands for an admin."""
    job = connection.execute(sa.select(removed_jobs).where(removed_jobs.c.id == job_id)).first()
    if job is None or not (reader in (None, job.owner) or {reader, shares.EVERYBODY} & set(job.shared_with or ())):
        return None
    return f"It was {job.cause}, on {datetime.fromtimestamp(job.removed_at, UTC):%Y-%m-%d at %H:%M UTC}"
