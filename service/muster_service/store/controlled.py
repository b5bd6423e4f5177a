"""The jobs that a controller runs. They take no lease: any scheduler may do any of their steps, and more than once."""

import sqlalchemy as sa

from muster.wire.jobs import JobError, Progress, State
from muster.wire.kinds import CONTROLLED_KINDS
from muster_service.store import endings
from muster_service.store.database import Now
from muster_service.store.schema import UNENDED, jobs
from muster_workers.base.messages import Outcome

_READY = sa.select(jobs.c.id, jobs.c.kind).where(
    jobs.c.state.in_(UNENDED), jobs.c.kind.in_(CONTROLLED_KINDS), ~jobs.c.blocked
)


def ready(connection: sa.Connection) -> dict[str, str]:
    """Return the kind of each that runs or may start, by its id."""
    return {row.id: row.kind for row in connection.execute(_READY)}


def start(connection: sa.Connection, job_id: str) -> None:
    started = {"started_at": Now(), "deadline": Now() + jobs.c.timeout_s, "waiting_reason": None, "attempt": 1}
    queued = jobs.update().where(jobs.c.id == job_id, jobs.c.state == State.QUEUED)
    connection.execute(queued.values(state=State.RUNNING, **started))


def show(connection: sa.Connection, job_id: str, progress: Progress, waiting_reason: str | None) -> None:
    running = jobs.update().where(_runs(job_id))
    connection.execute(running.values(progress=progress.model_dump(), waiting_reason=waiting_reason))


def finish(connection: sa.Connection, job_id: str, outcome: Outcome) -> None:
    """End the job. Its report follows when it is finalized."""
    error: JobError | None = outcome.error
    state = State.FAILED if error else State.SUCCEEDED
    endings.end(connection, _runs(job_id), state, result=outcome.result, error=error and error.model_dump())


def _runs(job_id: str) -> sa.ColumnElement[bool]:
    return (jobs.c.id == job_id) & (jobs.c.state == State.RUNNING)
