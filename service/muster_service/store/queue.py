"""The queue: which jobs are ready to start, and why the others wait."""

from collections.abc import Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from muster.wire.cluster import WaitingJob
from muster.wire.jobs import ErrorCode, JobError, JobInfo, Resources, State
from muster.wire.kinds import is_preemptible
from muster_service.store import endings
from muster_service.store.database import Now
from muster_service.store.schema import UNSUCCESSFUL, dependencies, jobs, requests
from muster_service.store.submissions import IN_LINE

_RECENT_S = 10

_READY = (jobs.c.state == State.QUEUED) & (jobs.c.blocked == sa.false())
_BLOCKED = (jobs.c.state == State.QUEUED) & (jobs.c.blocked == sa.true())

WAITED_S = Now() - sa.case((jobs.c.not_before > jobs.c.created_at, jobs.c.not_before), else_=jobs.c.created_at)
"""The seconds since a queued job became ready."""

_parent = jobs.alias("parent")
_PARENTS = (
    sa.select(_parent.c.id, _parent.c.state, _parent.c.error)
    .join(dependencies, dependencies.c.parent == _parent.c.seq)
    .where(dependencies.c.job == jobs.c.seq, dependencies.c.needs_success)
    .correlate(jobs)
)
_UNSUCCESSFUL = _parent.c.state.in_(UNSUCCESSFUL)
_A_PARENT_FAILED = _BLOCKED & _PARENTS.where(_UNSUCCESSFUL).exists()
_PARENTS_SUCCEEDED = _BLOCKED & ~_PARENTS.where(_parent.c.state != State.SUCCEEDED).exists()

_FOR_THE_POLICY = ("id", "seq", "priority", "kind", "name", "waiting_reason", "preemptible", "shared_with")
_SUBQUEUE = (jobs.c.shape, jobs.c.owner)
_IN_SHAPE = jobs.c.shape == sa.bindparam("shape")
_NEXT_OWNER = (
    sa.select(*_SUBQUEUE).where(_READY, _IN_SHAPE, jobs.c.owner > sa.bindparam("owner")).order_by(*_SUBQUEUE).limit(1)
)
_NEXT_SHAPE = sa.select(*_SUBQUEUE).where(_READY, jobs.c.shape > sa.bindparam("shape")).order_by(*_SUBQUEUE).limit(1)
_FIRST_IN_SUBQUEUE = (
    sa.select(*(jobs.c[name] for name in _FOR_THE_POLICY), requests.c.confined)
    .join_from(jobs, requests)
    .where(_READY, _IN_SHAPE, jobs.c.owner == sa.bindparam("owner"), jobs.c.not_before <= Now())
    .order_by(jobs.c.priority.desc(), jobs.c.seq)
    .limit(sa.bindparam("most"))
)
_ANY_TO_SETTLE = sa.select(sa.exists().where(_A_PARENT_FAILED) | sa.exists().where(_PARENTS_SUCCEEDED))
_just_ended = jobs.alias("just_ended")
_JUST_ENDED = sa.select(_just_ended.c.seq).where(_just_ended.c.finished_at.between(Now() - _RECENT_S, Now()))
_WAITS_TO_BE_SETTLED = (
    sa.exists().where(jobs.c.seq == dependencies.c.job, _A_PARENT_FAILED | _PARENTS_SUCCEEDED).correlate(dependencies)
)
_ANY_RECENT_TO_SETTLE = sa.select(sa.exists().where(dependencies.c.parent.in_(_JUST_ENDED), _WAITS_TO_BE_SETTLED))


@dataclass(frozen=True)
class Queued:
    id: str
    shape: Resources
    owner: str
    waiting_reason: str | None = None
    title: str = ""
    priority: int = 0
    seq: int = 0
    """A lower one is older."""
    preemptible: bool = False
    by_admin: bool = False
    is_shared: bool = False
    hides_more: bool = False
    """Whether its subqueue may go on behind it, unread."""


def heads(connection: sa.Connection, per_subqueue: int) -> list[Queued]:
    """Return the first ready jobs of each subqueue that needs a gang, by priority and then age.

    A subqueue has the jobs of one shape and one owner. Reading by subqueue means that jobs which cannot start never
    hide one that can, and that the cost does not grow with the queue.
    """
    found = []
    subqueue = connection.execute(_NEXT_SHAPE, {"shape": ""}).first()
    while subqueue:
        shape, here = Resources.model_validate_json(subqueue.shape), subqueue._asdict()
        rows = connection.execute(_FIRST_IN_SUBQUEUE, here | {"most": per_subqueue}) if shape.workers else ()
        for place, row in enumerate(rows, 1):
            job = Queued(
                row.id,
                shape,
                subqueue.owner,
                row.waiting_reason,
                title_of(row.kind, row.id, row.name),
                row.priority,
                row.seq,
                preemptible=is_preemptible(row.kind, row.preemptible),
                by_admin=not row.confined,
                is_shared=bool(row.shared_with),
                hides_more=place == per_subqueue,
            )
            found.append(job)
        subqueue = connection.execute(_NEXT_OWNER, here).first() or connection.execute(_NEXT_SHAPE, here).first()
    return sorted(found, key=lambda job: (-job.priority, job.seq))


def with_place(connection: sa.Connection, job: JobInfo) -> JobInfo:
    """Give a fuller waiting reason to a job that is too far back for the scheduler to have looked at it."""
    own = connection.execute(sa.select(jobs.c.seq, jobs.c.shape).where(jobs.c.id == job.id)).first()
    if own is None:
        return job
    is_ahead = (jobs.c.priority > job.priority) | ((jobs.c.priority == job.priority) & (jobs.c.seq < own.seq))
    ahead = sa.select(sa.func.count()).where(_READY, jobs.c.owner == job.owner, is_ahead)
    if not (count := connection.scalar(ahead)):
        return job
    reason = f"{IN_LINE}, behind {count:,} of {job.owner}'s jobs"
    if not job.shared_with:  # The first one's reason may name a job that a reader must not learn of.
        first = connection.execute(_FIRST_IN_SUBQUEUE, {"shape": own.shape, "owner": job.owner, "most": 1}).first()
        if first and first.waiting_reason != IN_LINE:
            reason += f". The first of this shape says: {first.waiting_reason}"
    return job.model_copy(update={"waiting_reason": reason})


def first_waiting(connection: sa.Connection, owner: str | None, limit: int) -> list[WaitingJob]:
    query = sa.select(jobs.c.id, jobs.c.name, jobs.c.owner, jobs.c.shape, jobs.c.waiting_reason).where(_READY)
    query = query.where(sa.true() if owner is None else jobs.c.owner == owner)
    rows = connection.execute(query.order_by(jobs.c.priority.desc(), jobs.c.seq).limit(limit)).mappings()
    return [WaitingJob(**row, resources=Resources.model_validate_json(row["shape"])) for row in rows]


def title_of(kind: str, job_id: str, name: str | None) -> str:
    """Return the job's name in Ray's dashboard."""
    return f"{kind} {job_id}" + (f" ({name})" if name else "")


def depth(connection: sa.Connection) -> tuple[int, float]:
    """Return how many jobs wait only for their turn or for room, and the longest such wait."""
    query = sa.select(sa.func.count(), sa.func.max(WAITED_S)).where(_READY, jobs.c.not_before <= Now())
    count, longest_s = connection.execute(query).one()
    return count, longest_s or 0


def set_waiting_reasons(connection: sa.Connection, reasons: Mapping[str, str]) -> None:
    """Skip a job that another transaction has locked, since waiting could deadlock. The next pass gets to it."""
    unlocked = (
        sa.select(jobs.c.id).where(jobs.c.id.in_(reasons), _READY).with_for_update(key_share=True, skip_locked=True)
    )
    if rows := [{"job_id": job_id, "waiting_reason": reasons[job_id]} for job_id in connection.scalars(unlocked)]:
        connection.execute(jobs.update().where(jobs.c.id == sa.bindparam("job_id")), rows)


def has_dependants_to_settle(connection: sa.Connection, *, thorough: bool = True) -> bool:
    """Return whether a blocked job can be freed or must fail.

    Without `thorough`, this checks only the dependants of jobs that just ended, at a cost that does not grow with the
    queue.
    """
    return bool(connection.scalar(_ANY_TO_SETTLE if thorough else _ANY_RECENT_TO_SETTLE))


def settle_dependants(connection: sa.Connection) -> None:
    """Free the jobs whose parents have all succeeded, and fail those with a parent that never will."""
    connection.execute(
        jobs.update().where(_PARENTS_SUCCEEDED).values(blocked=False, not_before=Now(), waiting_reason=IN_LINE)
    )
    for seq in connection.scalars(sa.select(jobs.c.seq).where(_A_PARENT_FAILED).order_by(jobs.c.seq).limit(200)).all():
        failed_parents = _PARENTS.where(_UNSUCCESSFUL, jobs.c.seq == seq).correlate(None)
        parent = connection.execute(failed_parents.order_by(_parent.c.finished_at)).first()
        if parent is not None:
            ending = f"failed: {parent.error['message']:.1000}" if parent.error else "was cancelled"
            error = JobError(code=ErrorCode.DEPENDENCY_FAILED, message=f"It needs job {parent.id}, which {ending}")
            endings.end(connection, (jobs.c.seq == seq) & _BLOCKED, State.FAILED, error=error.model_dump())
