import random

import pytest
import sqlalchemy as sa

from muster_service.store import attempts, endings, heartbeats, records
from muster_service.store.attempts import Lines
from muster_service.store.heartbeats import Beat
from muster_service.store.schema import jobs


def test_one_transaction_answers_each_attempt_by_its_own_fence(store):
    ids = [store.add() for _ in range(5)]
    _, _, requeued, deleted, stale = fences = [store.claim(each, lease_s=-1) for each in ids]
    store.do(endings.cancel, ids[1])
    store.interrupt(requeued)
    store.do(lambda connection: connection.execute(jobs.delete().where(jobs.c.seq == deleted.seq)))
    store.interrupt(stale)
    store.claim(ids[4], lease_s=-1)
    beats = [Beat(fence, {"waiting_reason": "changed"}, Lines([(0, "line\n")])) for fence in fences]
    answers = store.do(heartbeats.record, beats, 60)
    assert [answers[fence].standing for fence in fences] == ["held", "cancelled", "lost", "lost", "lost"]
    ids.pop(3)
    assert [store.get(each).waiting_reason == "changed" for each in ids] == [True, False, False, False]
    assert [bool(store.do(records.log_page, each).text) for each in ids] == [True, True, False, False]
    assert store.do(attempts.recover, "another", []) == [ids[3]]


def test_each_log_is_whole_and_in_order_whichever_answers_are_lost(store):
    rng, ids = random.Random(0), [store.add() for _ in range(4)]
    fences = [store.claim(each) for each in ids]
    printed, stored, cursors = (dict.fromkeys(fences, 0) for _ in range(3))
    for _ in range(40):
        printed = {fence: count + rng.randrange(3) for fence, count in printed.items()}
        texts = {each: [(0, f"{number}\n") for number in range(stored[each], printed[each])] for each in fences}
        answers = store.do(
            heartbeats.record, [Beat(each, {}, Lines(texts[each], cursors[each])) for each in fences], 60
        )
        if rng.random() < 0.6:
            stored, cursors = printed, {fence: answer.cursor for fence, answer in answers.items()}
    for job, fence in zip(ids, fences, strict=True):
        assert store.do(records.log_page, job).text == "".join(f"[rank 0] {n}\n" for n in range(printed[fence]))


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_a_job_that_is_locked_holds_up_no_other(store):
    locked, free = (store.claim(store.add()) for _ in range(2))
    with store.database.transaction() as other:
        other.execute(sa.select(jobs).where(jobs.c.seq == locked.seq).with_for_update())
        assert store.do(heartbeats.record, [Beat(locked), Beat(free)], 60).keys() == {free}
