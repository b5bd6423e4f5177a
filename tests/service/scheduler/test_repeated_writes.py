"""A write may commit after its caller has given up. The same tests on SQLite and on PostgreSQL."""

import asyncio
import logging
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from muster.wire.access import Caps
from muster.wire.jobs import JobError, Progress
from muster_service.gangs.clock import Clock
from muster_service.gangs.store_outages import StoreProbe
from muster_service.scheduler import attempt
from muster_service.scheduler.launch import Launch
from muster_service.scheduler.leases import Leases
from muster_service.settings import Settings
from muster_service.store import attempts, caps, counters, database, endings, queue, records, schema
from muster_service.store.attempts import Lines
from muster_service.store.database import DatabaseUnavailable
from muster_workers.base.messages import Outcome
from muster_workers.storage import open_storage
from muster_workers.storage.artifact_lists import write_list
from tests.support.policy import on
from tests.support.store import RANKS


class Late:
    """A database that commits the first try at each write, and then raises."""

    def __init__(self, real):
        self.read, self._write, self.tries = real.read, real.write, Counter()

    async def write(self, operation, *args, **kwargs):
        answer = await self._write(operation, *args, **kwargs)
        self.tries[operation] += 1
        if self.tries[operation] % 2:
            raise DatabaseUnavailable("It did not answer")
        return answer


def run(store, job, tmp_path, monkeypatch, ending, probe=None):
    """Runs the job as the scheduler does, on ranks that print two lines and then do what `ending` does."""
    late = Late(store.database)

    class Ranks:
        ranks, progress = RANKS, Progress
        dashboard_path = waiting_reason = node_fault = None

        def __init__(self, *_, **__):
            self.logs = [(0, "first\n")]

        def add_to_log(self, rank, text):
            self.logs.append((0, text))

        async def run(self, *_):
            while self.logs:  # until a heartbeat has been answered
                await asyncio.sleep(0)
            self.logs.append((0, "last\n"))
            return await ending(self.launch)

        async def stop(self, error=None):
            return error

    async def launch():
        settings = Settings(home=tmp_path).model_copy(update={"heartbeat_s": 0.01})
        gang = SimpleNamespace(id="g", name="g", members=[], placement=on("n", 1), kill=lambda: None)
        gang.get_ready = lambda: asyncio.sleep(0, True)
        leases = Leases(late, settings)
        renewing = asyncio.create_task(leases.keep_renewing())
        context = attempt.AttemptContext(late, settings, [], leases, None, probe or StoreProbe("", Clock(), 1), None)
        Ranks.launch = Launch(queue.Queued(job, None, "a"), gang)
        await Ranks.launch.run("me", context)
        renewing.cancel()

    monkeypatch.setattr(attempt, "Supervisor", Ranks)
    monkeypatch.setattr(database, "_RETRY_S", 0, raising=False)
    asyncio.run(launch())
    store.do(attempts.recover, "me", [])


@pytest.mark.parametrize(
    ("ending", "state", "attempts_left", "counted"),
    [
        ("success", "succeeded", 3, "succeeded"),
        ("fault", "queued", 2, "lost"),
        ("outage", "queued", 3, "handed_back"),
        ("preemption", "queued", 3, "preempted"),
        ("cancel", "cancelled", 3, "cancelled"),
    ],
)
def test_no_line_comes_twice_and_no_attempt_is_spent(
    store, tmp_path, monkeypatch, caplog, ending, state, attempts_left, counted
):
    async def end(launch):
        if ending == "success":
            return Outcome({"loss": 0.1})
        if ending == "fault":
            return Outcome(error=JobError(code="worker_lost", message="Lost a rank"))
        if ending == "outage":
            return Outcome(error=JobError(code="unavailable", message="The hub is unavailable"))
        launch.resize(0) if ending == "preemption" else store.do(endings.cancel, job)
        return await asyncio.Future()

    store.do(caps.put, Caps(owner="a", cpus=1))  # which the job itself uses up
    job = store.add()
    with caplog.at_level(logging.INFO):
        run(store, job, tmp_path, monkeypatch, end)
    row = store.do(lambda connection: connection.execute(schema.jobs.select()).one())
    assert (row.state, row.attempt, row.attempts_left) == (state, 1, attempts_left)
    assert row.preemptions == (ending == "preemption")
    lines = store.do(records.log_page, job).text.splitlines()
    assert (lines[:2], len(lines)) == (["[rank 0] first", "[rank 0] last"], 2 + (ending != "success"))
    assert len(store.do(records.artifacts_of, job)) == (0 if state == "queued" else 3)
    events = (counters.Name.ATTEMPTS, counters.Name.INTERRUPTIONS, counters.Name.ENDINGS)
    assert {key.label: n for key, n in store.do(counters.totals).items() if key.name in events} == {
        "cold": 1,
        counted: 1,
    }
    assert ("Succeeded" in caplog.messages, "broke off" in caplog.text) == (ending == "success", False)


@pytest.mark.parametrize(("limit_s", "state", "code"), [(60, "succeeded", None), (0, "failed", "storage")])
def test_a_list_of_artifacts_waits_for_a_store_that_is_away(store, tmp_path, monkeypatch, limit_s, state, code):
    folder, probe = Path(Settings(home=tmp_path).store), StoreProbe("", Clock(), limit_s)

    def come_back():
        folder.with_name("away").rename(folder)
        probe.record(None)

    async def end(_):
        storage = open_storage(str(folder))
        listed = write_list(storage, "list", {"shard": storage.put("shard", b"rows")})
        folder.rename(folder.with_name("away"))
        probe.record("It does not answer")
        asyncio.get_running_loop().call_later(0.5, come_back)
        return Outcome({"loss": 0.1}, artifact_lists=[listed])

    job = store.add()
    run(store, job, tmp_path, monkeypatch, end, probe)
    ended = store.do(records.get, job)
    assert (ended.state, ended.error and ended.error.code, ended.attempt) == (state, code, 1)
    assert ("shard" in store.do(records.artifacts_of, job)) == (state == "succeeded")
    assert not code or "The store has been away" in ended.error.message


def test_tries_at_a_log_may_commit_in_any_order_and_equal_lines_are_kept(store):
    fence, line = store.claim(job := store.add(), lease_s=-1), (0, "again\n")

    def beat(count, cursor=0):
        return store.beat(fence, Lines([line] * count, cursor), lease_s=-1).cursor

    cursor = beat(2)
    assert beat(1) == cursor - 1  # the first try, which was slower than the second
    beat(1, cursor)
    beat(2)
    store.do(attempts.recover, "another", [])
    closed = store.do(attempts.close_log, fence, job, Lines([line] * 2, cursor))
    assert closed.log.count("again") == 4


def test_a_recovery_that_runs_late_spares_a_job_that_was_claimed_meanwhile(store):
    class ClaimedOnceRead(set):
        def __contains__(self, job_id):
            was_claimed = super().__contains__(job_id)
            self.add(job)
            return was_claimed

    store.claim(job := store.add(), "me")
    assert store.do(attempts.recover, "me", ClaimedOnceRead()) == []
