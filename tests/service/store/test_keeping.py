"""Usage, pins, retention and sharing, on both databases."""

import asyncio
import logging
import time

import pytest
import sqlalchemy as sa

from muster.errors import BadRequest
from muster.wire.access import Caps
from muster.wire.requests import JobChanges
from muster_service.controllers import retention
from muster_service.store import (
    attempts,
    caps,
    changes,
    clusters,
    deletions,
    endings,
    expiry,
    leaderboard,
    queue,
    records,
    schema,
    shares,
    usage,
)
from muster_service.store.clusters import Member, Usage
from muster_service.store.counters import Cause
from muster_service.store.errors import NoSuchJob, WrongState
from muster_service.store.search import Filters
from muster_workers.storage import open_storage
from tests.support.evaluation_results import a_result
from tests.support.scored_jobs import PARAMS, finish


def ended(store, **fields):
    store.publish(store.claim(job := store.add(**fields)))
    return job


def change(store, job, **fields):
    return store.do(changes.apply, job, JobChanges(**fields))


def set_all(store, table, where=None, **values):
    store.do(
        lambda connection: connection.execute(
            table.update().where(sa.true() if where is None else where).values(values)
        )
    )


def test_usage_counts_each_attempt_within_the_period_and_outlives_its_job(store):
    job, table = store.add(workers=4), schema.attempt_usage
    store.interrupt(store.do(attempts.claim, job, "one", 60, workers=1).fence, Cause.RESIZED)
    store.publish(store.claim(job))
    ended(store, owner="b")
    set_all(store, table, table.c.attempt == 1, began_at=100, held_until=200)
    set_all(store, table, table.c.attempt == 2, began_at=300, held_until=350, gpus=2)
    set_all(store, schema.jobs, created_at=90)

    def used(*period):
        return [(each.cpu_s, each.gpu_s, each.stored_bytes) for each in store.do(usage.by_owner, "a", *period)]

    assert (store.get(job).preemptions, store.get(job).stored_bytes) == (0, 1)
    assert used() + used(150, 310) + used(200, 300) + used(0, 50) == [(300, 100, 1), (90, 20, 1), (0, 0, 1), (0, 0, 0)]
    store.do(deletions.delete, job)
    assert used() + used(0, 1000) == [(300, 100, 0), (300, 100, 1)]
    assert [(each.owner, each.cpu_s) for each in store.do(usage.by_owner, None)] == [("a", 300), ("b", 100)]


def test_an_attempt_counts_until_its_last_sign_of_life(store):
    def held_s():
        return store.do(usage.by_owner, "a")[0].cpu_s

    fence = store.claim(job := store.add(), lease_s=-1)
    set_all(store, schema.attempt_usage, began_at=time.time() - 500, held_until=time.time() - 400)
    assert held_s() == pytest.approx(100, abs=1)
    store.do(endings.cancel, job), store.heartbeat(fence)  # Its grace period counts too.
    assert held_s() == pytest.approx(500, abs=30)
    store.claim(store.add(), lease_s=-1), store.do(attempts.recover, "another", [])
    assert held_s() == pytest.approx(500, abs=30)


def test_a_cap_counts_the_workers_that_an_elastic_job_has(store):
    store.do(caps.put, Caps(owner="a", cpus=3))
    first, second = store.add(workers=4), store.add(workers=4)
    claims = [store.do(attempts.claim, job, "one", 60, workers=n) for job, n in [(first, 2), (second, 2), (second, 1)]]
    assert (list(map(bool, claims)), store.do(caps.allowances, {})["a"].cpus) == ([True, False, True], 3)


def test_a_job_far_back_learns_its_place(store):
    jobs = [store.add(priority=priority) for priority in (0, 0, 1, 0)]
    store.add(owner="b", priority=9), store.do(queue.set_waiting_reasons, {jobs[2]: "held for job x"})
    reason = "waiting for its turn in the queue, behind 2 of a's jobs"
    assert (
        store.do(queue.with_place, store.get(jobs[1])).waiting_reason
        == f"{reason}. The first of this shape says: held for job x"
    )
    assert store.do(queue.with_place, change(store, jobs[1], shared_with=["b"])).waiting_reason == reason


def test_retention_spares_what_is_pinned_or_needed_logs_the_rest_and_says_why_it_is_gone(store, tmp_path, caplog):
    old, pinned, needed, young = (ended(store) for _ in range(4))
    change(store, pinned, pinned=True), change(store, needed, shared_with=["b"]), change(store, old, shared_with=["c"])
    store.add(owner="b", after=[needed])
    set_all(store, schema.jobs, schema.jobs.c.id.in_([old, pinned, needed]), finished_at=1000)
    assert store.get(old).expires_at is None
    store.do(clusters.heartbeat, Member("one", None, 0, 86_400), 60, Usage())
    assert (store.get(old).expires_at.timestamp(), store.get(pinned).expires_at) == (87_400, None)
    with caplog.at_level(logging.INFO):
        asyncio.run(retention.clean_up(store.database, open_storage(str(tmp_path / "store")), 86_400))
    assert store.do(records.states, [old, pinned, needed, young]).keys() == {pinned, needed, young}
    assert caplog.messages == ["Removed by retention, with 1 stored bytes"]
    told = [store.do(expiry.why_gone, old, reader) or "" for reader in ("a", "c", None, "b")]
    assert ["removed by retention" in each for each in told] == [True, True, True, False]
    with pytest.raises(BadRequest, match="It was removed by retention"):
        store.add(after=[old])
    with pytest.raises(WrongState, match=r"^Another owner's job depends"):
        store.do(deletions.delete, needed, deletions.Order(reader="a"))
    with pytest.raises(WrongState, match="pinned"):  # as when it is pinned just after retention has chosen it
        store.do(deletions.delete, pinned, deletions.Order(spares_pinned=True))


def test_readers_find_a_shared_job_only_when_they_ask_and_only_while_it_is_shared(store):
    def found(reader, **filters):
        listed = store.do(records.page, Filters(reader, **filters), limit=9).jobs
        tables = store.do(leaderboard.page, Filters(reader, **filters), None, 9).tables
        assert {row.job for table in tables for row in table.rows} == {job.id for job in listed}
        return [job.id for job in listed]

    job, public = (finish(store, store.add(kind="evaluate", params=PARAMS), a_result(metrics={"f1": 1})) for _ in "12")
    assert change(store, job, shared_with=["c", "b", "b"]).shared_with == ["b", "c"]
    change(store, public, shared_with=["*"])
    assert [found("b"), found("b", shared=True), found("d", shared=True)] == [[], [public, job], [public]]
    assert store.do(shares.owner_of, job, "b") == "a"
    change(store, job, shared_with=[])
    with pytest.raises(NoSuchJob):
        store.do(shares.owner_of, job, "b")
    with pytest.raises(WrongState, match=f"{job} is no longer shared with b"):
        store.do(shares.check_still_shared, [public, job], "b")


def test_unsharing_fails_the_readers_queued_jobs_and_so_frees_the_job(store):
    change(store, job := ended(store), shared_with=["b", "c"])
    own, former, kept = (store.add(owner=owner, after=[job]) for owner in "abc")
    change(store, job, shared_with=["c"])
    assert [store.get(each).state for each in (own, former, kept)] == ["queued", "failed", "queued"]
    assert store.get(former).error.message == f"It needs job {job}, which is no longer shared with b"


def test_a_new_name_and_labels_hold_everywhere_and_keep_the_secrets(store):
    params = PARAMS | {"data": "https://me:hunter2pass@a.example/d.csv"}
    job = finish(
        store, store.add(kind="evaluate", params=params, name="old", labels={"a": "1"}), a_result(metrics={"f1": 1})
    )
    change(store, job, name="New name"), change(store, job, labels={"b": "2"})
    assert change(store, job).model_dump(include={"name", "labels"}) == {"name": "New name", "labels": {"b": "2"}}
    filters = [{"q": "old"}, {"q": "new NAME"}, {"labels": [("a", None)]}, {"labels": [("b", "2")]}]
    assert [len(store.do(records.page, Filters(**each), limit=9).jobs) for each in filters] == [0, 1, 0, 1]
    assert store.do(leaderboard.page, Filters(), None, 9).tables[0].rows[0].name == "New name"
    sent = store.do(records.as_sent, job)["request"]
    assert (sent["name"], sent["params"]["data"], "hunter2" in str(store.get(job))) == (
        "New name",
        params["data"],
        False,
    )
