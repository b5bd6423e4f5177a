"""Jobs and the cluster, as text for people."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from pydantic import ByteSize
from pydantic_core import to_json

from muster._text.rounding import readable, with_range
from muster._text.status import (
    amount_and_speed,
    amount_done,
    hours_text,
    notification_text,
    readers_text,
    resources_text,
    seconds_run,
    status_of,
)
from muster._text.summary import outcome_of, subject_of
from muster._text.table import text_table
from muster.cli import rankings
from muster.cli.tables import harmless, print_table
from muster.wire.access import ADMIN, Caps, Identity, TokenInfo
from muster.wire.cluster import ClusterInfo
from muster.wire.jobs import Checkpoint, Deletion, JobInfo
from muster.wire.kinds.evaluate import EvaluateResult
from muster.wire.kinds.gate import GateResult
from muster.wire.kinds.sweep import SweepResult
from muster.wire.metrics import main_metric
from muster.wire.tasks import BUILT_IN_TASKS
from muster.wire.uploads import UploadInfo
from muster.wire.usage import Usage

_LONGEST_NAME = 60


def print_json(reply: object) -> None:
    print(to_json(reply, indent=2).decode())


def print_job(job: JobInfo, page_url: str | None) -> None:
    facts = {
        "job": f"{job.id} ({job.kind})",
        "name": job.name,
        "owner": job.owner,
        "state": status_of(job),
        "progress": "" if job.result else amount_and_speed(job),
        "resources": resources_text(job),
        "priority": str(job.priority or ""),
        "labels": ", ".join(f"{key}={value}" for key, value in job.labels.items()),
        "retry of": job.retry_of,
        "sweep": job.parent,
        "webhook": job.notification and notification_text(job.notification),
        "shared with": readers_text(job),
        "kept": "pinned" if job.pinned else job.expires_at and f"until {_minute(job.expires_at)}",
        "ran for": _run_time(job),
        "page": page_url,
        "dashboard": page_url and job.dashboard_url,
    }
    if job.error:
        place = "" if job.error.rank is None else f" on rank {job.error.rank}"
        facts["error"] = f"{job.error.code}{place}: {job.error.message}"
    lines = ((name, value.split("\n")) for name, value in facts.items() if value)
    print_table([(name * (not place), line) for name, own in lines for place, line in enumerate(own)], has_header=False)
    if job.result:
        print()
        _print_result(job, job.result)
    if job.error and job.error.traceback:
        print("", *map(harmless, job.error.traceback.splitlines()), sep="\n")


def _print_result(job: JobInfo, result: Mapping[str, Any]) -> None:
    if job.kind == "sweep":
        rankings.print_sweep(SweepResult.model_validate(result), job.params["matrix"])
        return
    if job.kind == "gate":
        gate = GateResult.model_validate(result)
        rankings.print_comparison(gate.comparison, [gate.verdict])
        return
    print_table(list(_flattened(_with_intervals(_without_listings(result)))), has_header=False)
    for listing in _listings(result):
        print()
        header = [name.upper().replace("_", " ").replace("GB PER S", "GB/S") for name in listing[0]]
        alignments = "".join("<" if isinstance(value, str) else ">" for value in listing[0].values())
        print_table([header, *(list(map(readable, row.values())) for row in listing)], alignments)
    if result.get("slices"):
        scored = EvaluateResult.model_validate(result)
        metric = main_metric(scored.metrics, BUILT_IN_TASKS.get(job.params["task"]), scored.directions)
        for column, slices in scored.slices.items():
            print()
            rankings.print_slices(column, slices, metric or "")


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
            outcome_of(job) or amount_done(job),
            _clipped(job.name or subject_of(job)),
        )
        for job in jobs
    ]
    print_table([("ID", "KIND", "STATE", "OWNER", "CREATED", "RAN FOR", "PROGRESS", "NAME"), *rows], "<<<<<>")


def print_cluster(cluster: ClusterInfo) -> None:
    rows = [
        (
            node.id[:12],
            node.address,
            f"{node.free.cpus:g} of {node.total.cpus:g}",
            f"{node.free.gpus:g} of {node.total.gpus:g} {', '.join(node.accelerator_types)}",
            f"{node.free.memory_gb:.1f} of {node.total.memory_gb:.1f} GB",
        )
        for node in cluster.nodes
    ]
    print_table([("NODE", "ADDRESS", "FREE CPUS", "FREE GPUS", "FREE MEMORY"), *rows])
    print(f"\n{cluster.active_jobs} running, {cluster.queue_length} queued")
    for outage in cluster.outages:
        print(f"outage: {outage}")
    for node in cluster.nodes:
        if avoided := node.avoided:
            print(
                f"avoided: {node.id[:12]} ({node.address}) for {avoided.remaining_s:.0f} s more, since {avoided.reason}"
            )
    for gang in cluster.warm_gangs:
        print(f"warm: {gang.resources}, idle for {gang.idle_s:.0f} s")
    _print_queue(cluster)


def _print_queue(cluster: ClusterInfo) -> None:
    held = [(each.owner, each.used, each.queued_jobs, f"{each.weight:g}") for each in cluster.owners]
    others, queued = cluster.of_others()
    held += [("(others)", others, queued, "")] * bool(others.cpus or queued)
    if held:
        rows = [(who, f"{used.cpus:g}", f"{used.gpus:g}", f"{count:,}", weight) for who, used, count, weight in held]
        print()
        print_table([("OWNER", "CPUS", "GPUS", "QUEUED", "WEIGHT"), *rows], "<>>>>")
    if cluster.waiting:
        print()
        print_table(
            [("JOB", "OWNER", "WAITS"), *((job.id, job.owner, job.waiting_reason or "") for job in cluster.waiting)]
        )


def print_usage(usage: Usage) -> None:
    rows = [
        (each.owner, hours_text(each.gpu_s), hours_text(each.cpu_s), _size(each.stored_bytes)) for each in usage.owners
    ]
    print_table([("OWNER", "GPU HOURS", "CPU HOURS", "STORED"), *rows], "<>>>")


def print_readers(job: JobInfo) -> None:
    print(f"{job.id} is shared with {readers_text(job) or 'nobody'}")


def print_deletion(done: Deletion, *, dry_run: bool) -> None:
    if done.deleted:
        rows = [(job.id, job.kind, _size(job.stored_bytes), _clipped(job.name or "")) for job in done.deleted]
        print_table([("ID", "KIND", "STORED", "NAME"), *rows], "<<>")
    count, size = len(done.deleted), _size(sum(job.stored_bytes for job in done.deleted))
    print(f"{'Would delete' if dry_run else 'Deleted'} {count:,} job{'s' * (count != 1)}, with {size}")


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
    print_table([("ID", "OWNER", "SCOPES", "CREATED", "REVOKED", "NAME"), *rows])


def print_caps(caps: Sequence[Caps]) -> None:
    rows = [
        (
            each.owner,
            *(
                "any" if cap is None else readable(cap)
                for cap in (each.cpus, each.gpus, each.memory_gb, each.queued_jobs)
            ),
            f"{each.weight or 1:g}",
            "any" if each.owner == ADMIN and each.max_priority is None else str(each.max_priority or 0),
        )
        for each in caps
    ]
    print_table([("OWNER", "CPUS", "GPUS", "MEMORY GB", "QUEUED JOBS", "WEIGHT", "MAX PRIORITY"), *rows])


def print_identity(identity: Identity) -> None:
    facts = {
        "owner": identity.owner,
        "scopes": ", ".join(identity.scopes),
        "caps": readable(identity.caps.model_dump(exclude={"owner"})) or "none",
        "paths": "all" if identity.paths is None else ", ".join(identity.paths) or "none; local files are uploaded",
    }
    print_table(list(facts.items()), has_header=False)


def print_uploads(uploads: Sequence[UploadInfo]) -> None:
    rows = [
        (each.owner, f"{each.size:,}", _minute(each.used_at) if each.complete else "incomplete", each.uri)
        for each in uploads
    ]
    print_table([("OWNER", "BYTES", "LAST USED", "URI"), *rows], "<>")


def print_checkpoints(checkpoints: Sequence[Checkpoint]) -> None:
    rows = [(each.name, f"{each.size:,}", str(each.attempt or "earlier job")) for each in checkpoints]
    print_table([("NAME", "BYTES", "ATTEMPT"), *rows], "<>")


def _size(size: int) -> str:
    return ByteSize(size).human_readable(decimal=True, separator=" ")


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 3]}..."


def _minute(time: datetime | None) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M}" if time else ""


def _run_time(job: JobInfo) -> str:
    if (seconds := seconds_run(job)) is None:
        return ""
    return f"{seconds:.2f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def _listings(result: Mapping[str, Any]) -> list[list[dict[str, Any]]]:
    """Return the parts of a result that read best as tables of their own."""
    return [each for each in (result.get("measurements"), (result.get("communication") or {}).get("sites")) if each]


def _without_listings(result: Mapping[str, Any]) -> dict[str, Any]:
    profile = result.get("communication")
    # The report shows the classes better, and the rest of the provenance.
    shown = ("weights_key", "weights_prefix", "preprocessing")
    origin = {name: (result.get("provenance") or {}).get(name) for name in shown}
    in_report = dict.fromkeys(["per_class", "confusion_matrix", "directions", "slices"]) | {"provenance": origin}
    return {**result, **in_report, "measurements": None, "communication": profile and profile | {"sites": None}}


def _with_intervals(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return the result with an evaluation's intervals and their methods beside its metrics."""
    shown = dict(result)
    methods = shown.pop("interval_methods", {})
    if intervals := shown.pop("intervals", None):
        metrics = result["metrics"]
        rows = [(*with_range(value, intervals[name]), methods.get(name, "")) for name, value in metrics.items()]
        shown["metrics"] = dict(zip(metrics, text_table(rows).splitlines(), strict=False))
    return shown


def _flattened(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value and all(isinstance(item, int | float) for item in value):
            yield prefix + name, "  ".join(map(readable, value))
        elif isinstance(value, list):
            has_any = any(item is not None for item in value)  # a script returns nothing on each rank
            yield from (((prefix + name) * (not place), readable(item)) for place, item in enumerate(value) if has_any)
        elif value is not None and name != "format_version":
            yield prefix + name, readable(value)
