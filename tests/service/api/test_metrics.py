import random
import re
from collections import Counter

from muster.wire.jobs import JobError
from muster_service.api.metrics import exposition
from muster_service.store import clusters, counters, deletions, endings, schema
from muster_service.store.clusters import Member, Usage
from tests.support.kubernetes import CHART
from tests.support.metrics import samples_in
from tests.support.store import at_once


def metrics(store):
    return samples_in(store.do(exposition).decode())


def test_counters_match_the_jobs_whatever_is_compacted_or_deleted(store):
    chance, ended, attempts_begun = random.Random(0), Counter(), 0
    for _ in range(40):
        job = store.add()
        child = store.add(after=[job])
        for _ in range(chance.randrange(3)):
            store.interrupt(store.claim(job))
            attempts_begun += 1
        if chance.random() < 0.7:
            store.publish(store.claim(job), error=chance.choice([None, JobError(code="storage", message="")]))
            attempts_begun += 1
        store.do(endings.cancel, job)
        store.heads()
        ended.update(store.do(endings.cancel, each).state for each in (child, job))
        if chance.random() < 0.5:
            store.do(deletions.delete, job)
        if chance.random() < 0.2:
            store.do(counters.compact)
    seen = metrics(store)
    assert {state: seen["muster_jobs_ended_total", "netcheck", state] for state in ended} == ended
    assert len(ended) == 3
    assert (
        sum(seen["muster_jobs_failed_total", code, "netcheck"] for code in ("storage", "dependency_failed"))
        == ended["failed"]
    )
    assert seen["muster_attempts_total", "cold", "netcheck"] == attempts_begun
    assert seen["muster_queue_wait_seconds_count", "netcheck"] == attempts_begun


def test_compactions_beside_writes_lose_and_repeat_nothing(url, store):
    def work(other, number):
        for _ in range(15):
            other.do(counters.compact) if number % 2 else other.do(endings.cancel, other.add())

    at_once(url, 4, work)
    assert metrics(store)["muster_jobs_ended_total", "netcheck", "cancelled"] == 30


def test_a_wait_counts_from_when_the_job_was_ready(store):
    parent = store.add()
    child = store.add(after=[parent])
    store.do(
        lambda connection: connection.execute(schema.jobs.update().values(created_at=schema.jobs.c.created_at - 100))
    )
    seen = metrics(store)
    assert (seen[("muster_queue_depth",)], seen["muster_jobs", "netcheck", "queued"]) == (1, 2)
    assert 100 <= seen[("muster_queue_oldest_seconds",)] < 160
    store.publish(store.claim(parent))
    store.heads()
    store.claim(child)
    seen = metrics(store)
    assert [seen["muster_queue_wait_seconds_bucket", "netcheck", bound] for bound in ("60", "300", "+Inf")] == [1, 2, 2]


def test_gpus_are_summed_over_the_live_clusters(store):
    for name, lease_s, warm in ("a", 60, 1), ("b", 60, 2), ("dead", -1, 4):
        store.do(clusters.heartbeat, Member(name, None, 0), lease_s, Usage(gpus={"warm": warm}))
    assert (metrics(store)["muster_gpus", "warm"], metrics(store)["muster_schedulers", "active"]) == (3, 2)


def test_no_query_adds_up_what_each_replica_repeats():
    text = (CHART / "files/grafana.json").read_text() + (CHART / "files/alerts.yaml").read_text()
    queries = re.findall(r"expr\"?: (.*)", text)
    assert len(queries) > 20
    innermost = [
        re.findall(r"\b(sum|max|absent)\b", part)[-1] for each in queries for part in each.split("muster_")[:-1]
    ]
    assert set(innermost) == {"max", "absent"}
