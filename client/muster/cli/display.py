"""Jobs and the cluster, as text for people."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import BaseModel

from muster._progress import amount_done, status_of
from muster.wire.cluster import ClusterInfo
from muster.wire.jobs import JobInfo


def print_json(reply: BaseModel) -> None:
    print(reply.model_dump_json(indent=2))


def print_job(job: JobInfo) -> None:
    facts = {
        "job": f"{job.id} ({job.kind})",
        "name": job.name,
        "state": status_of(job),
        "progress": "" if job.result else amount_done(job),
        "resources": str(job.resources),
        "labels": ", ".join(f"{key}={value}" for key, value in job.labels.items()),
        "retry of": job.retry_of,
        "ran for": _run_time(job),
    }
    if job.error:
        place = "" if job.error.rank is None else f" on rank {job.error.rank}"
        facts["error"] = f"{job.error.code}{place}: {job.error.message}"
    _print_table([(name, value) for name, value in facts.items() if value])
    if job.result:
        print()
        _print_table(list(_flattened(job.result)))
    if job.error and job.error.traceback:
        print(f"\n{job.error.traceback.rstrip()}")


def print_jobs(jobs: Sequence[JobInfo]) -> None:
    if not jobs:
        print("No jobs.")
        return
    rows = [
        (
            job.id,
            job.kind,
            job.state,
            f"{job.created_at.astimezone():%Y-%m-%d %H:%M}",
            _run_time(job),
            amount_done(job),
            job.name or "",
        )
        for job in jobs
    ]
    _print_table([("ID", "KIND", "STATE", "CREATED", "RAN FOR", "PROGRESS", "NAME"), *rows])


def print_cluster(cluster: ClusterInfo) -> None:
    rows = [
        (
            node.id[:12],
            node.address,
            f"{node.free.cpus:g} of {node.total.cpus:g}",
            f"{node.free.gpus:g} of {node.total.gpus:g} {node.accelerator_type or ''}",
            f"{node.free.memory_gb:.1f} of {node.total.memory_gb:.1f} GB",
        )
        for node in cluster.nodes
    ]
    _print_table([("NODE", "ADDRESS", "FREE CPUS", "FREE GPUS", "FREE MEMORY"), *rows])
    print(f"\n{cluster.running} running, {cluster.queue_length} queued")
    for gang in cluster.warm_gangs:
        print(f"warm: {gang.resources}, idle for {gang.idle_s:.0f} s")


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _run_time(job: JobInfo) -> str:
    if job.started_at is None:
        return ""
    seconds = ((job.finished_at or datetime.now(UTC)) - job.started_at).total_seconds()
    return f"{seconds:.2f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def _flattened(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            yield from ((prefix + name, _readable(item)) for item in value)
        elif value is not None and name != "format_version":
            yield prefix + name, _readable(value)


def _readable(value: Any) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.5g}"
        case dict():
            return ", ".join(f"{name} {_readable(item)}" for name, item in value.items() if item is not None)
        case _:
            return str(value)
