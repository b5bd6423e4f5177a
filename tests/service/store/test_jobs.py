"""The same tests on SQLite and on PostgreSQL."""

import asyncio
from contextlib import suppress

import pytest

import muster
from muster.wire.access import Caps, TokenRequest
from muster.wire.jobs import JobError, Progress
from muster.wire.uploads import UploadRequest
from muster_service.controllers import retention
from muster_service.store import attempts, caps, deletions, endings, queue, records, schema, tokens, uploads
from muster_service.store.errors import NoSuchJob, QueueFull, WrongState
from muster_service.store.search import Filters
from muster_service.store.submissions import Idempotency
from muster_workers.base.messages import Outcome
from muster_workers.storage import open_storage
from muster_workers.storage.s3 import S3Storage
from muster_workers.storage.uploads import Pieces
from tests.support.store import RANKS, at_once
from tests.support.waiting import until


def test_a_job_goes_from_queued_to_succeeded(store):
    job = store.add(name="naïve'; --", labels={"team": "nlp"})
    assert (store.get(job).state, store.get(job).attempt, store.get(job).started_at) == ("queued", 1, None)
    fence = store.claim(job)
    assert (store.get(job).state, store.get(job).waiting_reason) == ("starting", None)
    assert store.heartbeat(fence, [(0, "one\ntwo\n"), (1, "three\n")])
    assert (store.get(job).state, store.get(job).ranks, store.get(job).progress.done) == ("running", RANKS, 1)
    assert store.publish(fence)
    ended = store.get(job)
    assert (ended.state, ended.result, ended.ranks, ended.name) == ("succeeded", {"from": "a"}, [], "naïve'; --")
    assert ended.created_at <= ended.started_at <= ended.finished_at
    assert store.do(records.log_page, job).text == "[rank 0] one\n[rank 0] two\n[rank 1] three\n"
    assert store.do(records.log_page, job, rank=1).text == "[rank 1] three\n"


def test_of_many_schedulers_one_gets_the_job(store, url):
    job = store.add()
    claims = at_once(url, 8, lambda other, number: other.do(attempts.claim, job, str(number), 60))
    assert [claim.fence.attempt for claim in claims if claim] == [1]


def test_a_stale_attempt_changes_nothing(store):
    job = store.add()
    stale = store.claim(job, "one", lease_s=-1)
    assert store.do(attempts.recover, "two", []) == [job]
    fresh = store.claim(job, "two")

    def stale_writes():
        return [
            store.heartbeat(stale, [(0, "stale\n")]),
            store.publish(stale, "stale"),
            store.do(attempts.requeue, stale, "fault"),
            store.interrupt(stale),
            store.do(attempts.close_log, stale, job, attempts.Lines([(0, "stale\n")])),
        ]

    assert not any(stale_writes())
    assert store.publish(fresh, "fresh")
    assert not any(stale_writes())
    assert not store.publish(fresh, "again")
    assert (store.get(job).attempt, store.get(job).result) == (2, {"from": "fresh"})
    assert list(store.do(records.artifacts_of, job)) == ["fresh"]
    assert "stale" not in store.do(records.log_page, job).text


def test_recovery_takes_only_abandoned_jobs(store):
    leased, ours, orphan = store.add(), store.add(), store.add()
    store.claim(leased, "other")
    store.claim(ours, "me", lease_s=-1)
    store.claim(orphan, "me")
    store.do(attempts.recover, "me", [ours])
    assert [store.get(job).state for job in (leased, ours, orphan)] == ["starting", "starting", "queued"]


def test_faults_spend_attempts_and_drains_do_not(store):
    job = store.add(max_attempts=2)
    assert store.interrupt(store.claim(job))
    for state in ("queued", "failed"):
        store.claim(job, lease_s=-1)
        store.do(attempts.recover, "other", [])
        assert store.get(job).state == state
        assert store.heads() == []  # it pauses first
    assert (store.get(job).attempt, store.get(job).error.code) == (3, "worker_lost")


def test_a_deadline_runs_from_the_first_start_even_while_the_job_waits(store):
    overdue, unstarted, patient = store.add(timeout_s=0.01), store.add(timeout_s=0.01), store.add(timeout_s=99)
    for job in (overdue, patient):
        store.interrupt(store.claim(job))
    assert until(lambda: store.do(attempts.fail_overdue)) == 1
    assert (store.get(overdue).error.code, store.heads()) == ("timeout", [unstarted, patient])
    assert 0 < store.do(attempts.claim, patient, "one", 60).remaining_s < 99


def test_a_final_state_is_never_left(store):
    cancelled, succeeded = store.add(), store.add()
    fence = store.claim(cancelled)
    first = store.do(endings.cancel, cancelled)
    assert not store.heartbeat(fence)
    assert not store.publish(fence)
    assert store.do(attempts.claim, cancelled, "one", 60) is None
    assert store.do(endings.cancel, cancelled) == first
    store.publish(store.claim(succeeded))
    assert (first.state, store.do(endings.cancel, succeeded).state) == ("cancelled", "succeeded")


def test_the_queue_goes_by_priority_then_age_and_no_shape_hides_another(store):
    huge = [store.add(workers=999, priority=9) for _ in range(4)]
    old, urgent, young = store.add(), store.add(workers=2, priority=5), store.add()
    assert store.heads(per_subqueue=2) == [*huge[:2], urgent, old, young]


def test_dependants_wait_for_all_parents(store):
    first, second = store.add(), store.add()
    child = store.add(kind="download", params={"manifest": f"job://{second}/a"}, after=[first])
    assert first in store.get(child).waiting_reason
    store.publish(store.claim(first))
    assert store.heads() == [second]
    assert store.do(attempts.claim, child, "one", 60) is None
    store.publish(store.claim(second))
    assert store.heads() == [child]
    with pytest.raises(muster.BadRequest, match="after: there is no job 'nobody'"):
        store.add(after=["nobody"])


def test_a_parent_that_ended_long_ago_is_found_by_a_full_scan(store):
    store.add(after=[parent := store.add()])
    assert not store.do(queue.has_dependants_to_settle)
    store.publish(store.claim(parent))
    store.do(lambda c: c.execute(schema.jobs.update().where(schema.jobs.c.id == parent).values(finished_at=1)))
    assert [store.do(queue.has_dependants_to_settle, thorough=each) for each in (False, True)] == [False, True]


def test_an_unsuccessful_parent_ends_its_descendants_with_the_reason(store):
    failed, cancelled = store.add(), store.add()
    child, other = store.add(after=[failed]), store.add(after=[cancelled])
    grandchild = store.add(after=[child])
    store.publish(store.claim(failed), error=JobError(code="bad_input", message="no such file"))
    store.do(endings.cancel, cancelled)
    assert store.heads() == []
    assert {store.get(job).error.code for job in (child, other, grandchild)} == {"dependency_failed"}
    assert store.get(other).error.message == f"It needs job {cancelled}, which was cancelled"
    assert store.get(grandchild).error.message.endswith(f"job {failed}, which failed: no such file")


def test_one_idempotency_key_makes_one_job(store, url):
    assert len(set(at_once(url, 20, lambda other, _: other.add(idempotency=Idempotency("key", "body"))))) == 1
    with pytest.raises(muster.BadRequest, match="another request"):
        store.add(idempotency=Idempotency("key", "other body"))
    assert len(store.do(records.page, limit=50).jobs) == 1


def test_pages_filter_and_never_skip_or_repeat(store):
    ids = [store.add(labels={"parity": str(number % 2), "third": str(number % 3)}) for number in range(12)][::-1]
    store.do(endings.cancel, ids[0])

    def listed(labels=(), **filters):
        found, cursor = [], None
        while True:
            page = store.do(records.page, Filters(labels=labels), limit=3, cursor=cursor, **filters)
            found += [job.id for job in page.jobs]
            if page.next_cursor is None:
                return found
            cursor = int(page.next_cursor)

    assert listed() == listed(labels=[("parity", None)]) == listed(kind="netcheck") == ids
    assert listed(labels=[("parity", "1")], state="queued") == ids[2::2]
    assert listed(labels=[("parity", "0"), ("third", "0")]) == ids[5::6]
    assert listed(kind="analyze") == []


def test_only_an_ended_job_that_nobody_needs_is_deleted(store):
    parent = store.add(labels={"a": "b"})
    child = store.add(after=[parent])
    with pytest.raises(WrongState, match="cancel it first"):
        store.do(deletions.delete, parent)
    fence = store.claim(parent)
    store.heartbeat(fence, [(0, "line\n")])
    store.publish(fence)
    with pytest.raises(WrongState, match=child):
        store.do(deletions.delete, parent)
    store.do(endings.cancel, child)
    for job in (parent, child):
        store.do(deletions.delete, job)
    with pytest.raises(NoSuchJob):
        store.get(parent)
    assert set(store.do(deletions.pending)) == {parent, child}
    for job in (parent, child):
        store.do(deletions.forget, job)
    left = [
        table.name
        for table in schema.metadata.sorted_tables
        if store.do(lambda c, t=table: c.execute(t.select()).all())
    ]
    assert sorted(left) == ["attempt_usage", "compatibility", "removed_jobs", "tallies"]


def test_retention_clears_old_jobs_and_what_faults_left(store, moto, monkeypatch):
    for name, value in moto.environment.items():
        monkeypatch.setenv(name, value)
    storage = S3Storage(moto.new_bucket())
    old, recent, deleted, live = (store.add() for _ in range(4))
    for job in (old, recent, deleted):
        store.publish(store.claim(job))
    store.do(deletions.delete, deleted)
    store.do(lambda c: c.execute(schema.jobs.update().where(schema.jobs.c.id == old).values(finished_at=1)))
    for job in (old, recent, deleted, live, "anothers"):
        storage.put(f"jobs/{job}/attempts/1/a", b"")
        storage.client.create_multipart_upload(Bucket=storage.bucket, Key=f"jobs/{job}/attempts/1/b")

    asyncio.run(retention.clean_up(store.database, storage, retention_s=None))
    assert set(storage.children("jobs")) == {old, recent, live, "anothers"}
    asyncio.run(retention.clean_up(store.database, storage, retention_s=3600))
    assert {job.id for job in store.do(records.page, limit=9).jobs} == {recent, live}
    assert set(storage.children("jobs")) == {recent, live, "anothers"}
    assert {upload.key.split("/")[1] for upload in storage.unfinished_uploads()} == {live, "anothers"}


def test_a_token_is_found_by_its_secret_alone(store):
    made = store.do(tokens.create, TokenRequest(owner="a", scopes=["submit", "read", "read"]))
    assert store.do(tokens.find, made.secret).scopes == ["read", "submit"]
    assert store.do(tokens.find, made.id) is store.do(tokens.find, made.secret[:-1]) is None
    store.do(tokens.revoke, made.id)
    assert store.do(tokens.find, made.secret).revoked_at


def test_caps_hold_against_many_replicas_and_schedulers(store, url):
    store.do(caps.put, Caps(owner="a", cpus=9))
    store.do(caps.put, Caps(owner="a", cpus=4, queued_jobs=5))

    def add(other, _):
        with suppress(QueueFull):
            return other.add(workers=2)

    added = list(filter(None, at_once(url, 8, add)))
    assert len(added) == 5
    assert sum(map(bool, at_once(url, 5, lambda other, n: other.do(attempts.claim, added[n], str(n), 60)))) == 2
    assert store.do(caps.allowances, {})["a"].cpus == 4


def test_one_owners_long_queue_hides_no_other_owners_job(store):
    ids = [store.add(owner=owner, workers=workers) for owner, workers in zip("bbbaca", [1, 1, 1, 1, 1, 2], strict=True)]
    assert store.heads(per_subqueue=1) == [ids[0], *ids[3:]]


def test_a_requests_secrets_are_read_only_to_run_it(store):
    params = {"urls": ["http://me:pw@host/"]}
    job = store.add(kind="download", params=params)
    assert (
        store.get(job).params["urls"]
        == store.do(records.page, limit=1).jobs[0].params["urls"]
        == ["http://me:***@host/"]
    )
    assert store.do(attempts.claim, job, "one", 60).request["params"]["urls"] == params["urls"]


def test_a_result_may_hold_a_nul(store):
    fence = store.claim(job := store.add())
    assert store.do(attempts.publish, fence, Outcome({"returns": ["a\0b"]}), Progress())
    assert store.get(job).result == {"returns": ["a\0b"]}


def test_a_page_of_huge_requests_ends_early_and_loses_none(store):
    ids = [store.add(kind="download", params={"urls": ["x" * 5000] * 1000}) for _ in range(3)]
    first = store.do(records.page, limit=10)
    second = store.do(records.page, limit=10, cursor=int(first.next_cursor))
    assert [[job.id for job in page.jobs] for page in (first, second)] == [[ids[2], ids[1]], [ids[0]]]
    assert second.jobs[0].params["urls"] == ["x" * 5000] * 1000


def test_retention_removes_an_upload_once_no_job_needs_it(store, tmp_path):
    storage, request = open_storage(str(tmp_path / "store")), UploadRequest(name="a", size=1, sha256="0" * 64)
    pieces = Pieces(storage, "a", request.sha256)
    storage.put(pieces.key(0), b"a")
    store.do(uploads.record, "a", request, complete=True)
    asyncio.run(retention.clean_up(store.database, storage, 60))
    reader = store.add(kind="download", params={"manifest": request.uri})
    until(lambda: store.do(uploads.expired, 0.001))
    asyncio.run(retention.clean_up(store.database, storage, 0.001))
    assert not pieces.missing(1)
    store.do(endings.cancel, reader)
    asyncio.run(retention.clean_up(store.database, storage, 0.001))
    assert (list(pieces.missing(1)), store.do(uploads.page, None, "", 10).uploads) == ([0], [])
