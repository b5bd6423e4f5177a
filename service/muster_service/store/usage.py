"""Counts the time for which attempts hold CPUs and GPUs, and the bytes that jobs store."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import sqlalchemy as sa

from muster.wire.jobs import Resources
from muster.wire.usage import OwnerUsage
from muster_service.store.database import Now
from muster_service.store.schema import artifacts, attempt_usage, jobs, removed_jobs, uploads

STORED_BYTES = jobs.c.artifact_bytes + jobs.c.checkpoint_bytes

_BEGIN = attempt_usage.insert().values(began_at=Now(), held_until=Now())
_EXTEND = (
    attempt_usage.update()
    .where(attempt_usage.c.job == sa.bindparam("seq"), attempt_usage.c.attempt == sa.bindparam("number"))
    .values(held_until=Now())
)
_OF_ARTIFACTS = sa.select(sa.func.coalesce(sa.func.sum(artifacts.c.size), 0)).where(artifacts.c.job == jobs.c.seq)
_COUNT_ARTIFACTS = (
    jobs.update().where(jobs.c.seq == sa.bindparam("job")).values(artifact_bytes=_OF_ARTIFACTS.scalar_subquery())
)


def begin(connection: sa.Connection, job: Mapping[Any, Any]) -> None:
    connection.execute(_BEGIN, _row(job))


def extend(connection: sa.Connection, attempts: Iterable[tuple[int, int]]) -> None:
    """Note that these attempts, each a job's `seq` and a number, have held their gangs until now."""
    if rows := [{"seq": seq, "number": number} for seq, number in attempts]:
        connection.execute(_EXTEND, rows)


def count_artifacts(connection: sa.Connection, seq: int) -> None:
    connection.execute(_COUNT_ARTIFACTS, {"job": seq})


def count_checkpoints(connection: sa.Connection, seq: int, size: int) -> None:
    connection.execute(jobs.update().where(jobs.c.seq == seq).values(checkpoint_bytes=size))


def add_earlier_job(connection: sa.Connection, job: Mapping[Any, Any]) -> None:
    """Count a job that an earlier release has ended. Only its first start and its end are known."""
    count_artifacts(connection, job["seq"])
    if job["started_at"] and not connection.scalar(sa.select(sa.exists().where(attempt_usage.c.job == job["seq"]))):
        times = {"began_at": job["started_at"], "held_until": job["finished_at"]}
        connection.execute(attempt_usage.insert(), _row(job) | times)


def by_owner(
    connection: sa.Connection, owner: str | None, since: float | None = None, until: float | None = None
) -> list[OwnerUsage]:
    """Return the time within the period, and the bytes that were stored at its end."""
    since, until = since or 0, until if until is not None else connection.execute(sa.select(Now() + 1)).scalar_one()
    began, held = attempt_usage.c.began_at, attempt_usage.c.held_until
    seconds = sa.case((held > until, until), else_=held) - sa.case((began < since, since), else_=began)
    was_there = (removed_jobs.c.created_at < until) & (removed_jobs.c.removed_at >= until)
    times = {"cpu_s": attempt_usage.c.cpus * seconds, "gpu_s": attempt_usage.c.gpus * seconds}
    parts: list[tuple[sa.Table, dict[str, Any], sa.ColumnElement[bool]]] = [
        (attempt_usage, times, (held > since) & (began < until)),
        (jobs, {"stored_bytes": STORED_BYTES}, jobs.c.created_at < until),
        (removed_jobs, {"stored_bytes": removed_jobs.c.stored_bytes}, was_there),
        (uploads, {"stored_bytes": uploads.c.size}, uploads.c.complete & (uploads.c.used_at < until)),
    ]
    sums = defaultdict[str, dict[str, Any]](dict, {owner: {}} if owner else {})
    for table, amounts, where in parts:
        query = sa.select(table.c.owner, *map(sa.func.sum, amounts.values())).where(where).group_by(table.c.owner)
        for whose, *found in connection.execute(query.where(table.c.owner == owner) if owner else query):
            sums[whose] |= {name: sums[whose].get(name, 0) + each for name, each in zip(amounts, found, strict=True)}
    return [OwnerUsage(owner=whose, **sums[whose]) for whose in sorted(sums)]


def _row(job: Mapping[Any, Any]) -> dict[str, Any]:
    shape = Resources.model_validate_json(job["shape"])
    workers = job["workers"] or shape.workers
    held = {"cpus": workers * shape.cpus_per_worker, "gpus": workers * shape.gpus_per_worker}
    return {"job": job["seq"], "attempt": job["attempt"], "owner": job["owner"], **held}
