"""What a retry keeps from being deleted, and which jobs it takes along, on SQLite and on PostgreSQL."""

import asyncio
from contextlib import suppress
from dataclasses import replace

import pytest

from muster.wire.jobs import JobError
from muster_service.controllers import retention
from muster_service.store import deletions, endings, retries, schema
from muster_service.store.errors import NoSuchJob, WrongState
from muster_service.store.ids import new_id
from muster_workers.storage import open_storage
from tests.support.store import at_once, submission


def retry(store, *lineage, **fields):
    made = replace(submission(**fields), job_id=new_id(), earlier_jobs=list(lineage))
    return store.do(retries.add, made, []).id


def cancelled(store, job):
    return store.do(endings.cancel, job).id


def taken_along(store, job, owner=None):
    store.heads()
    return [each["id"] for each in store.do(retries.jobs_to_retry, job, owner, dependents=True)][1:]


def test_neither_a_delete_nor_retention_takes_a_job_that_an_unended_retry_resumes_from(store, tmp_path):
    first = cancelled(store, store.add())
    middle = cancelled(store, retry(store, first))
    last, storage = retry(store, middle, first), open_storage(str(tmp_path / "store"))
    storage.put(f"jobs/{first}/checkpoints/1/checkpoint.pt", b"")
    for job in (first, middle):
        with pytest.raises(WrongState, match=f"Job {last} resumes from job {job}"):
            store.do(deletions.delete, job)
    store.do(lambda c: c.execute(schema.jobs.update().where(schema.jobs.c.id != last).values(finished_at=1)))
    asyncio.run(retention.clean_up(store.database, storage, retention_s=3600))
    assert storage.children("jobs") == [first]
    cancelled(store, last)
    asyncio.run(retention.clean_up(store.database, storage, retention_s=3600))
    assert storage.children("jobs") == []


def test_of_a_delete_and_a_retry_at_once_exactly_one_wins(store, url):
    olds = [cancelled(store, store.add()) for _ in range(4)]

    def act(other, number):
        with suppress(NoSuchJob, WrongState):
            return retry(other, olds[number // 2]) if number % 2 else other.do(deletions.delete, olds[number // 2]) or 1

    outcomes = at_once(url, 8, act)
    assert [bool(deleted) + bool(made) for deleted, made in zip(outcomes[::2], outcomes[1::2], strict=True)] == [1] * 4


def test_dependents_are_those_that_never_ran_and_have_no_retry_with_parents_first(store):
    first = store.add()
    second = store.add(after=[first])
    third = store.add(after=[second, first])
    cancelled(store, first)
    assert taken_along(store, first) == [second, third]
    first_again = retry(store, first)
    second_again = retry(store, second, after=[first_again])
    cancelled(store, first_again)
    assert taken_along(store, first_again) == [second_again, third]  # although the third is older
    assert taken_along(store, first_again, owner="another") == []

    store.publish(store.claim(fine := store.add()))
    store.publish(store.claim(store.add(after=[fine])), error=JobError(code="user_code", message="its own fault"))
    cancelled(store, store.add(after=[fine]))
    assert taken_along(store, fine) == []


def test_only_a_parent_that_did_not_succeed_gives_way_to_its_newest_hopeful_retry(store):
    store.publish(store.claim(fine := store.add()))
    lost, alone, gone = (cancelled(store, store.add()) for _ in range(3))
    retry(store, fine)
    retry(store, lost)
    newest = retry(store, lost)
    cancelled(store, retry(store, lost))
    store.publish(store.claim(heir := retry(store, gone)))
    store.do(deletions.delete, gone)
    assert store.do(retries.successors, [fine, lost, alone, gone], "a", {}) == {lost: newest, gone: heir}
    assert store.do(retries.successors, [lost, gone], "another", {}) == {}
