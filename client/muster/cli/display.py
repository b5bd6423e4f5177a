"""Jobs and the cluster, as text for people."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from muster._progress import amount_done, status_of
from muster.wire.access import Caps, Identity, TokenInfo
from muster.wire.cluster import ClusterInfo
from muster.wire.jobs import JobInfo
from muster.wire.uploads import UploadInfo


def print_json(reply: BaseModel | Sequence[BaseModel]) -> None:
    print(to_json(reply, indent=2).decode())


def print_job(job: JobInfo) -> None:
    facts = {
        "job": f"{job.id} ({job.kind})",
        "name": job.name,
        "owner": job.owner,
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
            job.owner,
            _minute(job.created_at),
            _run_time(job),
            amount_done(job),
            job.name or "",
        )
        for job in jobs
    ]
    _print_table([("ID", "KIND", "STATE", "OWNER", "CREATED", "RAN FOR", "PROGRESS", "NAME"), *rows])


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


def print_tokens(tokens: Sequence[TokenInfo]) -> None:
    rows = [
        (
            each.id,
            each.owner,
            ",".join(each.scopes),
            _minute(each.created_at),
            _minute(each.revoked_at),
            each.name or "",
        )
        for each in tokens
    ]
    _print_table([("ID", "OWNER", "SCOPES", "CREATED", "REVOKED", "NAME"), *rows])


def print_caps(caps: Sequence[Caps]) -> None:
    rows = [
        (each.owner, *("any" if cap is None else _readable(cap) for cap in (each.cpus, each.gpus, each.queued_jobs)))
        for each in caps
    ]
    _print_table([("OWNER", "CPUS", "GPUS", "QUEUED JOBS"), *rows])


def print_identity(identity: Identity) -> None:
    facts = {
        "owner": identity.owner,
        "scopes": ", ".join(identity.scopes),
        "caps": _readable(identity.caps.model_dump(exclude={"owner"})) or "none",
        "paths": "all" if identity.paths is None else ", ".join(identity.paths) or "none; local files are uploaded",
    }
    _print_table(list(facts.items()))


def print_uploads(uploads: Sequence[UploadInfo]) -> None:
    rows = [
        (each.owner, f"{each.size:,}", _minute(each.used_at) if each.complete else "incomplete", each.uri)
        for each in uploads
    ]
    _print_table([("OWNER", "BYTES", "LAST USED", "URI"), *rows])


def _minute(time: datetime | None) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M}" if time else ""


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
