"""The `/metrics` route. Its figures come from the database, so all replicas agree and a restart resets nothing."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate

import sqlalchemy as sa
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from muster.wire.jobs import ErrorCode, State
from muster.wire.kinds import KINDS
from muster_service.api.backend import BackendDep
from muster_service.store import clusters, counters, queue, records
from muster_service.store.counters import BUCKETS_S, SUM, Key, Name
from muster_service.store.schema import UNENDED

router = APIRouter()

_USES = ("busy", "warm", "other", "free")


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(backend: BackendDep) -> Response:
    """Return the metrics in Prometheus's text format. The route needs no token, and names no job or owner."""
    return Response(await backend.database.read(exposition), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def exposition(connection: sa.Connection) -> bytes:
    return generate_latest(_Collector(connection))


class _Collector:
    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection

    def collect(self) -> Iterator[Metric]:
        yield from _jobs(self._connection)
        yield from _clusters(clusters.alive(self._connection))
        yield from _history(counters.totals(self._connection))


def _jobs(connection: sa.Connection) -> Iterator[Metric]:
    depth, longest_s = queue.depth(connection)
    yield GaugeMetricFamily("muster_queue_depth", "Jobs that wait only for their turn or for room.", depth)
    yield GaugeMetricFamily("muster_queue_oldest_seconds", "The longest that one of them has waited.", longest_s)
    counts = records.count_unended(connection)
    yield _gauge(
        "jobs",
        "Jobs that have not ended.",
        ["kind", "state"],
        {(kind, state): counts.get((kind, state), 0) for kind in KINDS for state in UNENDED},
    )
    running = records.progress_of_running(connection)
    yield _gauge(
        "progress_per_second",
        "The speed of running jobs, in each kind's unit: files, samples, and so on.",
        ["kind"],
        {(kind,): sum(progress.per_s or 0 for its, progress in running if its == kind) for kind in KINDS},
    )
    speed = sum(progress.bytes_per_s or 0 for _, progress in running)
    yield GaugeMetricFamily("muster_download_bytes_per_second", "The speed of running downloads.", speed)


def _clusters(alive: list[clusters.Alive]) -> Iterator[Metric]:
    roles = Counter("superseded" if each.superseded else "active" for each in alive)
    by_role: dict[tuple[str, ...], float] = {(role,): roles[role] for role in ("active", "superseded")}
    yield _gauge("schedulers", "Live schedulers. A superseded one is making way in an upgrade.", ["role"], by_role)
    usages = [each.usage for each in alive]
    yield GaugeMetricFamily("muster_nodes", "Ray nodes, heads included.", sum(each.nodes for each in usages))
    yield GaugeMetricFamily("muster_warm_gangs", "Idle gangs.", sum(each.warm_gangs for each in usages))
    for name in ("cpus", "gpus"):
        yield _gauge(
            name,
            "By use: busy with a job, held idle by a warm gang, taken by other work on Ray, or free.",
            ["use"],
            {(use,): sum(getattr(each, name).get(use, 0) for each in usages) for use in _USES},
        )


def _history(totals: Mapping[Key, float]) -> Iterator[Metric]:
    """Yield the counters and histograms. Each series starts at zero, or `increase` would miss its first event."""

    def counter(name: str, text: str, counted: Name, label: str, values: Iterable[str]) -> Metric:
        family = CounterMetricFamily(f"muster_{name}", text, labels=["kind", label])
        for value in values:
            for kind in KINDS:
                family.add_metric([kind, value], totals[Key(counted, kind, value)])
        return family

    def histogram(name: str, text: str, counted: Name) -> Metric:
        family = HistogramMetricFamily(f"muster_{name}", text, labels=["kind"])
        for kind in KINDS:
            counts = accumulate(totals[Key(counted, kind, bound)] for bound in BUCKETS_S)
            family.add_metric([kind], list(zip(BUCKETS_S, counts, strict=True)), totals[Key(counted, kind, SUM)])
        return family

    ended = [state for state in State if state.ended]
    yield counter("jobs_ended", "Jobs that have ended.", Name.ENDINGS, "state", ended)
    yield counter("jobs_failed", "Failed jobs, by error code.", Name.FAILURES, "code", ErrorCode)
    yield counter("attempts", "Attempts begun, by the gang that they got.", Name.ATTEMPTS, "gang", ["warm", "cold"])
    yield counter("attempts_requeued", "Attempts that put their job back.", Name.INTERRUPTIONS, "cause", counters.Cause)
    yield histogram("queue_wait_seconds", "From being ready to an attempt's start.", Name.WAIT)
    yield histogram("job_duration_seconds", "From a job's first start to its end.", Name.DURATION)
    for name, text, kind, field in (
        ("downloaded_bytes", "Bytes in the results of downloads.", "download", "bytes"),
        ("downloaded_files", "Files in the results of downloads.", "download", "succeeded"),
        ("evaluated_samples", "Samples in the results of evaluations.", "evaluate", "samples"),
    ):
        yield CounterMetricFamily(f"muster_{name}", text, totals[Key(Name.RESULT, kind, field)])
    artifact_bytes = sum(totals[Key(Name.ARTIFACT_BYTES, kind)] for kind in KINDS)
    yield CounterMetricFamily("muster_artifact_bytes", "Bytes of the artifacts that jobs published.", artifact_bytes)


def _gauge(name: str, text: str, labels: list[str], values: Mapping[tuple[str, ...], float]) -> Metric:
    family = GaugeMetricFamily(f"muster_{name}", text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
