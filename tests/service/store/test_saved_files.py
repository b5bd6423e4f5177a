"""How the files that a program saves become its job's artifacts, on SQLite and PostgreSQL."""

import asyncio
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from muster.wire.jobs import JobError
from muster_service.scheduler.collector import Collector
from muster_service.store import attempts, endings, records, saved_files
from muster_workers.data import curves
from muster_workers.data.parquet import table_of, to_parquet
from muster_workers.storage import Stored, open_storage
from muster_workers.storage.saved import SavedFile, Saver

RUN = {"kind": "run", "params": {"code": "/train.py"}}


def saved(name, content, *, origin="artifact", rank=0, attempt=1, at=0, job_id="job"):
    stored = content and Stored(
        key=f"jobs/{job_id}/saved/{attempt}/{rank}{content}/x", size=len(content), sha256=content
    )
    return SavedFile(origin=origin, name=name, rank=rank, attempt=attempt, saved_ns=at, stored=stored)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([saved("a", "1"), saved("a", "2", attempt=2, rank=1), saved("b", "3")], {"a": "2", "b": "3"}),
        ([saved("a", "1"), saved("a", "2", rank=1), saved("a", "3", attempt=2)], {"rank0/a": "3", "rank1/a": "2"}),
        ([saved("a", "1", origin="folder", rank=rank) for rank in (0, 4)], {"a": "1"}),
        ([saved("a", str(rank), origin="folder", rank=rank) for rank in (0, 4)], {"rank0/a": "0", "rank4/a": "4"}),
        ([saved("a", "1", origin="folder"), saved("a", None, origin="folder", attempt=2)], {}),
        ([saved("a", "1"), saved("a", None, origin="folder")], {"a": "1"}),
        ([saved("a", "1", origin="folder"), saved("a", "1")], {"a": "1"}),
        ([saved("a", "1", origin="folder"), saved("a", "2")], {"a": "2", "files/a": "1"}),
        ([saved("logs.txt", "1", origin="folder"), saved("log", "2", origin="log")], {"files/logs.txt": "1"}),
        ([saved("logs.txt/a", "1", origin="folder")], {"files/logs.txt/a": "1"}),
        (
            [saved("a", "11", origin="folder"), saved("a", "2", origin="unsettled", attempt=2)],
            {"a": "11", "a.partial": "2"},
        ),
        ([saved("a", "1", origin="folder"), saved("a", "2", origin="unsettled", at=1)], {"a": "2"}),
        ([saved("a", "1", origin="folder", at=1), saved("a", "22", origin="unsettled")], {"a": "1"}),
        ([saved("a", None, origin="folder", attempt=2), saved("a", "2", origin="unsettled")], {}),
        ([saved("m", "1"), saved("m", "2", origin="curves", attempt=0)], {"m": "2", "files/m": "1"}),
    ],
)
def test_which_version_of_a_name_is_the_artifact(files, expected):
    for order in (files, files[::-1]):
        assert {name: each.sha256 for name, each in saved_files.artifacts_from(order).items()} == expected


def test_receipts_may_come_in_any_order_and_twice(store):
    rng = random.Random(0)
    for _ in range(10):
        fence = store.claim(job_id := store.add(**RUN))
        saves = [
            saved(rng.choice("abc"), rng.choice([str(at), None]), origin="folder", at=at, job_id=job_id)
            for at in range(12)
        ]
        replaced = set()
        for files in rng.sample([saves[start : start + 3] for start in range(0, 12, 3)] * 2, 8):
            replaced.update(store.do(saved_files.record, fence, job_id, files))
        last = {name: stored for name, stored in {file.name: file.stored for file in saves}.items() if stored}
        assert store.do(records.artifacts_of, job_id) == last
        assert replaced == {file.stored.key for file in saves if file.stored and file.stored not in last.values()}


def test_a_stale_attempt_lists_nothing(store):
    stale = store.claim(job_id := store.add(**RUN))
    store.interrupt(stale)
    store.claim(job_id)
    assert store.do(saved_files.record, stale, job_id, [saved("a", "1", job_id=job_id)]) is None
    assert store.do(records.artifacts_of, job_id) == {}


def test_a_retry_takes_over_files_and_curves_from_every_earlier_job(store, tmp_path):
    location = str(tmp_path / "store")

    def save(job_id, rank, name, content):
        origin, data = ("log", to_parquet(table_of(content, curves.SCHEMA))) if name == "log" else ("artifact", content)
        (tmp_path / "file").write_bytes(data)
        saver = Saver(location, job_id, 1, rank)
        saver.announce([saver.upload(origin, name, tmp_path / "file", lambda: None)])

    async def run(earlier, saves):
        job_id = store.add(**RUN)
        collector = Collector(store.database, location, job_id, store.claim(job_id))
        for _ in range(2):
            await collector.take_over(earlier)
        for each in saves:
            save(job_id, *each)
            await collector.collect()
        return job_id

    saves = [(0, "a", b"old"), (0, "a", b"first"), (0, "b", b"first"), (0, "own", b"0"), (1, "own", b"1")]
    logs = [(1, "log", [(1, "loss", 9), (1, "other", 5)]), (0, "log", [(1, "loss", 1), (2, "loss", 2)])]
    first = asyncio.run(run([], saves + logs))
    never_ran = store.add(**RUN)
    last = asyncio.run(run([never_ran, first], [(0, "b", b"last"), (1, "log", [(2, "loss", 20), (3, "loss", 30)])]))
    storage = open_storage(location)
    assert len(list(storage.walk(f"jobs/{first}"))) == 4 + 2 + 1  # no replaced version, and no receipt
    storage.delete_folder(f"jobs/{first}")
    found = {name: storage.get(each.key) for name, each in store.do(records.artifacts_of, last).items()}
    rows = pq.read_table(pa.BufferReader(found.pop("metrics.parquet"))).to_pylist()
    assert found == {"a": b"first", "b": b"last", "rank0/own": b"0", "rank1/own": b"1"}
    expected = [(1, "loss", 1), (1, "other", 5), (2, "loss", 20), (3, "loss", 30)]
    assert [tuple(row.values()) for row in rows] == expected


def test_only_the_checkpoints_of_a_job_that_had_already_failed_need_no_success(store):
    def reading(name, **fields):
        return store.add(kind="run", params={"code": "/a.py", "inputs": {"x": f"job://{parent}/{name}"}}, **fields)

    fence = store.claim(parent := store.add(**RUN))
    early = reading("checkpoints/best")
    store.publish(fence, error=JobError(code="user_code", message="no"))
    other = store.add()
    late, blocked = reading("checkpoints/best"), reading("checkpoints/best", after=[other])
    failing = [early, reading("model.pt"), reading("checkpoints/best", after=[parent])]
    assert store.heads() == [other, late]
    assert {store.get(each).error.code for each in failing} == {"dependency_failed"}
    store.publish(store.claim(other))
    assert store.heads() == [late, blocked]


def test_a_cancelled_attempt_keeps_its_lease_and_log_until_it_has_stopped(store):
    fence = store.claim(job_id := store.add(**RUN))
    assert store.beat(fence).standing == "held"
    store.do(endings.cancel, job_id)
    assert store.beat(fence, attempts.Lines([(0, "saving\n")])).standing == "cancelled"
    assert (store.do(records.any_is_stopping, [job_id]), store.do(attempts.any_to_finalize)) == (True, False)
    store.do(attempts.attach, fence, {})
    assert store.do(records.any_is_stopping, [job_id]) is False
    assert store.beat(fence).standing == "lost"
    assert store.do(records.log_page, job_id).text == "[rank 0] saving\n"
