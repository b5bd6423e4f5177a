"""An attempt's changes to its job. After the claim, each is fenced: it does nothing unless the attempt is current.

A write may commit after its caller has stopped waiting, so each is safe to repeat, and a repeat gives the same answer.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sqlalchemy as sa

from muster.wire.jobs import ErrorCode, JobError, JobInfo, Progress, State
from muster_service.store import caps, counters, endings, queue, records, usage
from muster_service.store.counters import Cause
from muster_service.store.database import Now, insert_for
from muster_service.store.schema import ACTIVE, UNENDED, artifacts, jobs, logs, requests
from muster_workers.base.messages import Artifacts, Outcome, Stored

_LONGEST_BACKOFF_S = 30
_FINALIZED_AT_ONCE = 4
_FINALIZE_RETRY_S = 300
_FINALIZE_IS_DUE = jobs.c.files_due.between(0, Now())
_SCHEDULER_LOST = "Lost the scheduler or the cluster that ran it"
_LEFT_S = (jobs.c.deadline - Now()).label("left_s")
_BACK_IN_QUEUE = {"state": State.QUEUED, "ranks": None, "scheduler": None, "lease_until": None}

# The statement is built once, since building it takes longer than running it.
_CLAIM = (
    jobs.update()
    .where(
        jobs.c.id == sa.bindparam("job_id"), jobs.c.state == State.QUEUED, ~jobs.c.blocked, jobs.c.not_before <= Now()
    )
    .values(
        state=State.STARTING,
        attempt=jobs.c.attempt + 1,
        scheduler=sa.bindparam("by"),
        lease_until=Now() + sa.bindparam("lease_s", type_=sa.Double),
        waiting_reason=None,
        gang=sa.bindparam("on_gang"),
        workers=sa.bindparam("on_workers"),
        dashboard_url=None,
        started_at=sa.func.coalesce(jobs.c.started_at, Now()),
        deadline=sa.func.coalesce(jobs.c.deadline, Now() + jobs.c.timeout_s),
    )
    .returning(jobs, _LEFT_S, queue.WAITED_S.label("waited_s"))
)
_REQUEST = records.REQUESTS_AS_SENT.add_columns(requests.c.code).where(requests.c.job == sa.bindparam("job"))
_ROWS_SINCE = sa.select(logs.c.seq).where(
    logs.c.job == sa.bindparam("job"),
    logs.c.seq > sa.bindparam("cursor"),
    logs.c.attempt == sa.bindparam("attempt"),
    logs.c.lines != sa.bindparam("other"),
)


@dataclass(frozen=True)
class Fence:
    """A fencing token, which identifies one attempt at one job."""

    seq: int
    attempt: int

    @property
    def is_latest(self) -> sa.ColumnElement[bool]:
        return (jobs.c.seq == self.seq) & (jobs.c.attempt == self.attempt)

    @property
    def holds(self) -> sa.ColumnElement[bool]:
        return self.is_latest & jobs.c.state.in_(ACTIVE)


@dataclass(frozen=True)
class Claim:
    fence: Fence
    job_id: str
    owner: str
    confined: bool
    request: dict[str, Any] = field(repr=False)
    earlier_jobs: list[str]
    attempts_left: int
    """The attempts that remain, including this one."""
    remaining_s: float | None
    """The time until the job's deadline, if it has one."""
    code: bytes | None = field(default=None, repr=False)


class Lines(NamedTuple):
    """Texts to append to the log, each with its rank. A repeated write starts with the same texts, and may add more."""

    texts: Sequence[tuple[int, str]] = ()
    cursor: int = 0
    """The attempt's last row that is known to be stored. Any rows after it are the first of `texts`."""


class Interruption(NamedTuple):
    """Why the scheduler stops an attempt that is doing well."""

    cause: Cause
    message: str


class ClosedLog(NamedTuple):
    job: JobInfo
    log: str
    """The log of all the job's attempts."""
    cursor: int


def claim(
    connection: sa.Connection,
    job_id: str,
    scheduler: str,
    lease_s: float,
    *,
    gang: str = "",
    warm: bool = False,
    workers: int | None = None,
) -> Claim | None:
    """Begin a new attempt, unless the job has left the queue or its owner has reached a cap. `workers` is the gang's.

    A repeat by the same scheduler, for the same gang, gives the attempt that the first call began.
    """
    values = {"job_id": job_id, "by": scheduler, "lease_s": lease_s, "on_gang": gang, "on_workers": workers}
    job = connection.execute(_CLAIM, values).first() if caps.admits(connection, job_id, workers) else None
    if job is not None:
        counters.count_attempt(connection, job.kind, job.waited_s, warm=warm)
        usage.begin(connection, job._asdict())
    else:
        ours = jobs.c.id == job_id, jobs.c.state == State.STARTING, jobs.c.scheduler == scheduler, jobs.c.gang == gang
        renewed = jobs.update().where(*ours).values(lease_until=Now() + lease_s)
        if (job := connection.execute(renewed.returning(jobs, _LEFT_S)).first()) is None:
            return None
    stored = connection.execute(_REQUEST, {"job": job.seq}).one()
    fence = Fence(job.seq, job.attempt)
    return Claim(
        fence,
        job_id,
        job.owner,
        stored.confined,
        stored.request,
        stored.earlier_jobs,
        job.attempts_left,
        job.left_s,
        stored.code,
    )


def close_log(connection: sa.Connection, fence: Fence, job_id: str, lines: Lines) -> ClosedLog | None:
    """Append the attempt's last lines, even if it was cancelled. Return None if a newer attempt has taken over."""
    still_open = fence.is_latest & jobs.c.state.not_in([State.SUCCEEDED, State.FAILED])
    if not connection.scalar(sa.select(jobs.c.seq).where(still_open).with_for_update()):
        return None
    cursor = append_lines(connection, fence, lines)
    usage.extend(connection, [(fence.seq, fence.attempt)])
    return ClosedLog(records.get(connection, job_id), records.log_page(connection, job_id).text, cursor)


def add_artifacts(connection: sa.Connection, fence: Fence, listed: Artifacts) -> bool:
    """Add some of a job's many artifacts, just before `publish`. Return whether the attempt is still current."""
    if not connection.scalar(sa.select(jobs.c.seq).where(fence.holds).with_for_update()):
        return False
    _insert_artifacts(connection, fence, listed)
    return True


def publish(
    connection: sa.Connection,
    fence: Fence,
    outcome: Outcome,
    progress: Progress,
    dashboard_url: str | None = None,
    added_bytes: int = 0,
) -> bool:
    """End the job with its result, error and artifacts, all at once. Return whether this outcome stands.

    `added_bytes` is the size of the artifacts that the job has already.
    """
    state = State.FAILED if outcome.error else State.SUCCEEDED
    artifact_bytes = added_bytes + sum(stored.size for stored in outcome.artifacts.values())
    ending = {
        "dashboard_url": dashboard_url,
        "files_due": None if "result.json" in outcome.artifacts else Now(),
        "result": outcome.result,
        "error": outcome.error and outcome.error.model_dump(),
        "progress": progress.model_dump(),
    }
    if not endings.end(connection, fence.holds, state, artifact_bytes, **ending):
        stored = sa.select(jobs.c.state, jobs.c.result, jobs.c.error).where(fence.is_latest)
        return connection.execute(stored).first() == (state, ending["result"], ending["error"])
    _insert_artifacts(connection, fence, outcome.artifacts)
    return True


def any_to_finalize(connection: sa.Connection) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(_FINALIZE_IS_DUE))))


def claim_to_finalize(connection: sa.Connection) -> dict[str, Fence]:
    """Claim a few ended jobs that lack their result, log and report. No other caller gets them for five minutes."""
    due = sa.select(jobs.c.seq).where(_FINALIZE_IS_DUE).limit(_FINALIZED_AT_ONCE).with_for_update(skip_locked=True)
    taken = (
        jobs.update().where(jobs.c.seq.in_(connection.scalars(due).all())).values(files_due=Now() + _FINALIZE_RETRY_S)
    )
    rows = connection.execute(taken.returning(jobs.c.id, jobs.c.seq, jobs.c.attempt))
    return {row.id: Fence(row.seq, row.attempt) for row in rows}


def unfinalized(connection: sa.Connection, job_ids: Collection[str]) -> dict[str, Fence]:
    """Return those of the ended jobs that still lack their result, log and report."""
    query = sa.select(jobs.c.id, jobs.c.seq, jobs.c.attempt).where(
        jobs.c.id.in_(job_ids), jobs.c.files_due.is_not(None)
    )
    return {row.id: Fence(row.seq, row.attempt) for row in connection.execute(query)}


def attach(connection: sa.Connection, fence: Fence, files: Artifacts) -> None:
    """Add the result, log and report to the artifacts of a job that ended without them."""
    lacking = jobs.update().where(fence.is_latest, jobs.c.files_due.is_not(None))
    if connection.execute(lacking.values(files_due=None, lease_until=None)).rowcount:
        _insert_artifacts(connection, fence, files)
        usage.count_artifacts(connection, fence.seq)


def requeue(connection: sa.Connection, fence: Fence, fault: str) -> bool:
    """Requeue the job after a fault, with exponential backoff. This uses up one attempt."""
    again = {
        "attempts_left": jobs.c.attempts_left - 1,
        "not_before": _after_backoff(fence),
        "waiting_reason": f"pausing before attempt {fence.attempt + 1}. {fault}",
    }
    return _interrupt(connection, fence, again, Cause.LOST)


def requeue_for_outage(connection: sa.Connection, fence: Fence, cause: str) -> bool:
    """Requeue the job because a service that it needs is away, with exponential backoff. This uses up no attempt."""
    again = {"not_before": _after_backoff(fence), "waiting_reason": f"waiting to try again. {cause}"}
    return _interrupt(connection, fence, again, Cause.HANDED_BACK)


def requeue_interrupted(connection: sa.Connection, fence: Fence, interruption: Interruption) -> bool:
    """Requeue the job to free its room, or to change its size. This uses up no attempt."""
    again = {
        "not_before": Now(),
        "waiting_reason": f"waiting to resume. {interruption.message}",
        "preemptions": jobs.c.preemptions + int(interruption.cause == Cause.PREEMPTED),
    }
    return _interrupt(connection, fence, again, interruption.cause)


def recover(
    connection: sa.Connection, scheduler: str, running_here: Collection[str], *, trusts_leases: bool = True
) -> list[str]:
    """Requeue or fail the abandoned jobs: their lease has expired, or is this scheduler's and it does not run them.

    Pass a live view as `running_here`, so that a call that runs late spares the jobs that were claimed meanwhile.
    Just after an outage of the database, an expired lease says nothing about its scheduler.
    """
    is_expired = jobs.c.lease_until < Now() if trusts_leases else sa.false()
    abandoned = jobs.c.state.in_(ACTIVE) & (is_expired | (jobs.c.scheduler == scheduler))
    found = [
        job_id for job_id in connection.scalars(sa.select(jobs.c.id).where(abandoned)) if job_id not in running_here
    ]
    locking = sa.select(jobs).where(abandoned, jobs.c.id.in_(found)).with_for_update(skip_locked=True)
    rows = [job for job in connection.execute(locking) if job.id not in running_here] if found else []
    for job in rows:
        fence = Fence(job.seq, job.attempt)
        insert_logs(connection, fence, [(0, _recovery_line(fence))])
        if job.attempts_left > 1:
            requeue(connection, fence, _SCHEDULER_LOST)
        else:
            error = JobError(code=ErrorCode.WORKER_LOST, message=f"{_SCHEDULER_LOST}, and no attempt is left")
            publish(connection, fence, Outcome(error=error), Progress(**job.progress or {}), job.dashboard_url)
    return [job.id for job in rows]


def fail_overdue(connection: sa.Connection) -> int:
    """Fail the jobs whose deadline has passed while no attempt runs them."""
    # Select by deadline alone, which few jobs have. Selecting by state would read the whole queue.
    rows = connection.execute(sa.select(jobs).where(jobs.c.deadline.between(0, Now()))).all()
    return sum(
        endings.end(
            connection,
            (jobs.c.seq == job.seq) & jobs.c.state.in_(UNENDED) & jobs.c.scheduler.is_(None),
            State.FAILED,
            error=timed_out(job.timeout_s).model_dump(),
        )
        for job in rows
    )


def timed_out(timeout_s: float | None) -> JobError:
    return JobError(code=ErrorCode.TIMEOUT, message=f"The job did not end within {timeout_s:g} s (`timeout_s`)")


def _after_backoff(fence: Fence) -> sa.ColumnElement[float]:
    return Now() + min(0.25 * float(2 ** min(fence.attempt, 10)), _LONGEST_BACKOFF_S)


def _interrupt(connection: sa.Connection, fence: Fence, values: dict[str, Any], cause: Cause) -> bool:
    queued = jobs.update().where(fence.holds).values(_BACK_IN_QUEUE | values)
    if kind := connection.scalar(queued.returning(jobs.c.kind)):
        counters.count_interruption(connection, kind, cause)
    return kind is not None


def append_lines(connection: sa.Connection, fence: Fence, lines: Lines) -> int:
    """Append the texts that no earlier try stored, and return the cursor. The caller has locked the job's row."""
    if not lines.texts:
        return lines.cursor
    since = {"job": fence.seq, "attempt": fence.attempt, "cursor": lines.cursor, "other": _recovery_line(fence)}
    stored = sorted(connection.scalars(_ROWS_SINCE, since))[: len(lines.texts)]
    return max([*stored, *insert_logs(connection, fence, lines.texts[len(stored) :])])


def _recovery_line(fence: Fence) -> str:
    """Return the only row of an attempt's log that the attempt does not write itself."""
    return f"muster: attempt {fence.attempt} ended. {_SCHEDULER_LOST}\n"


def insert_logs(connection: sa.Connection, fence: Fence, texts: Sequence[tuple[int, str]]) -> Sequence[int]:
    rows = [{"job": fence.seq, "attempt": fence.attempt, "rank": rank, "lines": text} for rank, text in texts]
    return connection.scalars(logs.insert().returning(logs.c.seq), rows).all() if rows else []


def _insert_artifacts(connection: sa.Connection, fence: Fence, published: Artifacts) -> None:
    if published:
        rows = [{"job": fence.seq, "name": name, **stored.model_dump()} for name, stored in published.items()]
        insert = insert_for(connection, artifacts)  # A try or an attempt that was cut off may have added some.
        newer = {name: insert.excluded[name] for name in Stored.model_fields}
        connection.execute(insert.on_conflict_do_update(index_elements=list(artifacts.primary_key), set_=newer), rows)
