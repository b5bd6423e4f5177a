"""Reads jobs with their logs and artifacts."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from muster.wire.jobs import JobInfo, JobPage, Progress, Resources, State
from muster.wire.kinds import is_preemptible
from muster_service.store import expiry, schema, search
from muster_service.store.database import Now
from muster_service.store.errors import NoSuchJob
from muster_service.store.schema import UNENDED, artifacts, jobs, logs, requests, search_texts
from muster_workers.base.messages import Artifacts
from muster_workers.storage import Stored

_FINALIZE_WAIT_S = 10
_INLINE_REQUEST_BYTES = 2**14
_PAGE_BYTES = 2**23

# A cancelled job's attempt keeps its lease until it has stopped its ranks and stored what they saved.
_IS_STOPPING = (jobs.c.state == State.CANCELLED) & jobs.c.files_due.is_not(None) & (jobs.c.lease_until > Now())
_BEING_FINALIZED = _IS_STOPPING | (jobs.c.files_due.is_not(None) & (jobs.c.finished_at > Now() - _FINALIZE_WAIT_S))

WHOLE_JOBS = sa.select(jobs, requests.c.request, requests.c.earlier_jobs, expiry.EXPIRES_AT).join_from(jobs, requests)

_WHOLE_JOB = WHOLE_JOBS.where(jobs.c.id == sa.bindparam("job_id"))

REQUESTS_AS_SENT = sa.select(
    sa.func.coalesce(requests.c.secret_request, requests.c.request).label("request"),
    requests.c.confined,
    requests.c.earlier_jobs,
)
"""Selects requests with their secrets, so use it only to run a job."""

# A large request is fetched by itself, once it is known that the page has room for it.
_SMALL_REQUEST = sa.case((requests.c.request_bytes <= _INLINE_REQUEST_BYTES, requests.c.request))
_LISTED_JOBS = sa.select(
    jobs, _SMALL_REQUEST.label("request"), requests.c.request_bytes, requests.c.earlier_jobs, expiry.EXPIRES_AT
).join_from(jobs, requests)


class LogPage(NamedTuple):
    text: str
    cursor: int


class LogTail(NamedTuple):
    chunks: dict[int, str]
    """By their cursors."""
    is_cut: bool


def job_info(row: Mapping[str, Any]) -> JobInfo:
    return JobInfo.model_validate(
        {
            **row["request"],
            **row,
            "resources": Resources.model_validate_json(row["shape"]),
            "attempt": max(row["attempt"], 1),
            "retry_of": next(iter(row["earlier_jobs"]), None),
            "progress": _progress(row),
            "ranks": row["ranks"] or [],
            "preemptible": is_preemptible(row["kind"], row["preemptible"]),
            "shared_with": row["shared_with"] or [],
            "stored_bytes": row["artifact_bytes"] + row["checkpoint_bytes"],
        }
    )


def _progress(row: Mapping[str, Any]) -> dict[str, Any]:
    no_speed = {} if row["state"] == State.RUNNING else dict.fromkeys(["per_s", "bytes_per_s", "remaining_s"])
    return {**(row["progress"] or {}), **no_speed}


def ping(connection: sa.Connection) -> None:
    """Make a write that changes nothing, which a read-only database refuses."""
    connection.execute(jobs.delete().where(jobs.c.seq == -1))


def as_sent(connection: sa.Connection, job_id: str) -> dict[str, Any]:
    """Return the job's row with its unredacted request."""
    return _row(connection, REQUESTS_AS_SENT.add_columns(jobs).join_from(requests, jobs), job_id)


def get(connection: sa.Connection, job_id: str) -> JobInfo:
    row = connection.execute(_WHOLE_JOB, {"job_id": job_id}).mappings().first()
    if row is None:
        raise NoSuchJob(job_id)
    return job_info(dict(row))


def state_and_progress(connection: sa.Connection, job_id: str) -> tuple[tuple[Any, ...], Progress]:
    """Return the fields that mark a change of state, and the progress, without reading the possibly large request."""
    row = _row(connection, sa.select(jobs.c.state, jobs.c.attempt, jobs.c.waiting_reason, jobs.c.progress), job_id)
    return (row["state"], row["attempt"], row["waiting_reason"]), Progress(**_progress(row))


def page(
    connection: sa.Connection,
    filters: search.Filters = search.Filters(),  # noqa: B008 (it is immutable)
    *,
    limit: int,
    state: State | None = None,
    kind: str | None = None,
    cursor: int | None = None,
    ended_s_ago: float | None = None,
) -> JobPage:
    """Return a page of jobs, newest first. A page of huge requests ends early."""
    query = _LISTED_JOBS.where(search.of_owner(filters, jobs.c.seq, jobs.c.owner))
    order: sa.ColumnElement[int] = jobs.c.seq
    if filters.q:
        query = query.join(search_texts, search_texts.c.job == jobs.c.seq)
        query, order = query.where(search.has_text(search_texts.c.text, filters.q)), search_texts.c.job
    for key, value in filters.labels:
        labelled = search.jobs_with_label(key, value).subquery()
        # That column equals jobs.seq, but lets the label's index give the order too.
        query, order = query.join(labelled, labelled.c.job == jobs.c.seq), labelled.c.job
    if filters.parent is not None:
        query, order = query.where(jobs.c.seq.in_(search.jobs_of_sweep(filters.parent))), jobs.c.seq
    for column, wanted in (jobs.c.state, state), (jobs.c.kind, kind):
        if wanted is not None:
            query = query.where(column == wanted)
    if ended_s_ago is not None:
        query = query.where(jobs.c.finished_at <= Now() - ended_s_ago)
    if cursor is not None:
        query = query.where(order < cursor)
    rows = connection.execute(query.order_by(order.desc()).limit(limit + 1)).mappings().all()
    found, size = [], 0
    for row in rows[:limit]:
        request = row["request"] or connection.scalar(sa.select(requests.c.request).where(requests.c.job == row["seq"]))
        found.append(job_info(dict(row) | {"request": request}))
        if (size := size + row["request_bytes"]) > _PAGE_BYTES:
            break
    return JobPage(jobs=found, next_cursor=str(rows[len(found) - 1]["seq"]) if len(rows) > len(found) else None)


def states(connection: sa.Connection, job_ids: Collection[str]) -> dict[str, State]:
    rows = connection.execute(sa.select(jobs.c.id, jobs.c.state).where(jobs.c.id.in_(job_ids)))
    return {row.id: State(row.state) for row in rows}


def parents(connection: sa.Connection, job_id: str) -> dict[str, State]:
    """Return the state of each job that this one needs or needed, unless that has been deleted."""
    own = sa.select(schema.dependencies.c.parent).where(schema.dependencies.c.job == _seq_of(connection, job_id))
    rows = connection.execute(sa.select(jobs.c.id, jobs.c.state).where(jobs.c.seq.in_(own)).order_by(jobs.c.seq))
    return {row.id: State(row.state) for row in rows}


def count(connection: sa.Connection, wanted: Sequence[State]) -> int:
    return connection.execute(sa.select(sa.func.count()).where(jobs.c.state.in_(wanted))).scalar_one()


def count_queued_by_owner(connection: sa.Connection) -> dict[str, int]:
    query = sa.select(jobs.c.owner, sa.func.count()).where(jobs.c.state == State.QUEUED).group_by(jobs.c.owner)
    return dict(connection.execute(query).all())


def count_unended(connection: sa.Connection) -> dict[tuple[str, str], int]:
    """Return the number of unended jobs, by kind and state."""
    key = (jobs.c.kind, jobs.c.state)
    rows = connection.execute(sa.select(*key, sa.func.count()).where(jobs.c.state.in_(UNENDED)).group_by(*key))
    return {(kind, state): number for kind, state, number in rows}


def progress_of_running(connection: sa.Connection) -> list[tuple[str, Progress]]:
    """Return the kind and the progress of each running job."""
    rows = connection.execute(sa.select(jobs.c.kind, jobs.c.progress).where(jobs.c.state == State.RUNNING))
    return [(kind, Progress(**progress or {})) for kind, progress in rows]


def artifacts_of(connection: sa.Connection, job_id: str, *, after: str = "", limit: int | None = None) -> Artifacts:
    """Return the job's artifacts, sorted by name."""
    return _artifacts(connection, job_id, artifacts.c.name > after, limit)


def artifact(connection: sa.Connection, job_id: str, name: str) -> Stored | None:
    return _artifacts(connection, job_id, artifacts.c.name == name, 1).get(name)


def is_being_finalized(connection: sa.Connection, job_id: str) -> bool:
    """Return whether the job has only just ended, and still lacks its result, log and report."""
    return connection.scalar(sa.select(jobs.c.seq).where(jobs.c.id == job_id, _BEING_FINALIZED)) is not None


def any_is_stopping(connection: sa.Connection, job_ids: Collection[str]) -> bool:
    """Return whether one of the jobs has been cancelled, and may still be saving."""
    return connection.scalar(sa.select(jobs.c.seq).where(jobs.c.id.in_(job_ids), _IS_STOPPING).limit(1)) is not None


def log_may_grow(connection: sa.Connection, job_id: str) -> bool:
    """Return whether more lines may come. A cancelled job's last lines come after its end, until it is finalized."""
    growing = jobs.c.state.in_(UNENDED) | (_BEING_FINALIZED & (jobs.c.attempt > 0))
    return connection.scalar(sa.select(jobs.c.seq).where(jobs.c.id == job_id, growing)) is not None


def log_page(
    connection: sa.Connection,
    job_id: str,
    *,
    rank: int | None = None,
    cursor: int = 0,
    limit: int | None = None,
) -> LogPage:
    """Return the lines of all attempts after `cursor`, each with its rank."""
    query = sa.select(logs).where(logs.c.job == _seq_of(connection, job_id), logs.c.seq > cursor)
    if rank is not None:
        query = query.where(logs.c.rank == rank)
    rows = connection.execute(query.order_by(logs.c.seq).limit(limit)).all()
    return LogPage("".join(map(_with_rank, rows)), rows[-1].seq if rows else cursor)


def log_tail(connection: sa.Connection, job_id: str, rank: int | None, rows: int, characters: int) -> LogTail:
    """Return the log's last rows, or the end of them. A row holds what one rank printed between two heartbeats."""
    own = sa.select(logs).where(
        logs.c.job == _seq_of(connection, job_id), sa.true() if rank is None else logs.c.rank == rank
    )
    chunks: dict[int, str] = {}
    for row in connection.execute(own.order_by(logs.c.seq.desc()).limit(rows + 1)):
        if len(chunks) == rows or characters <= 0:
            return LogTail(dict(reversed(chunks.items())), is_cut=True)
        text = _with_rank(row)
        chunks[row.seq] = text if len(text) <= characters else f"\N{HORIZONTAL ELLIPSIS}{text[-characters:]}"
        characters -= len(text)
    return LogTail(dict(reversed(chunks.items())), is_cut=characters < 0)


def _with_rank(row: Any) -> str:
    return "".join(f"[rank {row.rank}] {line}\n" for line in row.lines.splitlines())


def _artifacts(connection: sa.Connection, job_id: str, where: sa.ColumnElement[bool], limit: int | None) -> Artifacts:
    query = sa.select(artifacts).where(artifacts.c.job == _seq_of(connection, job_id), where)
    rows = connection.execute(query.order_by(artifacts.c.name).limit(limit))
    return {row.name: Stored(key=row.key, size=row.size, sha256=row.sha256) for row in rows}


def _seq_of(connection: sa.Connection, job_id: str) -> int:
    return int(_row(connection, sa.select(jobs.c.seq), job_id)["seq"])


def _row(connection: sa.Connection, query: sa.Select[*tuple[Any, ...]], job_id: str) -> dict[str, Any]:
    row = connection.execute(query.where(jobs.c.id == job_id)).mappings().first()
    if row is None:
        raise NoSuchJob(job_id)
    return dict(row)
