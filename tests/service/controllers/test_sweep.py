"""A sweep's controller on a real database. The tests end its jobs themselves."""

import asyncio
import math
import threading
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from muster._text.summary import title_of
from muster.wire.access import Caps
from muster.wire.jobs import NO_GANG, JobError, Progress
from muster.wire.kinds.sweep import SweepResult
from muster.wire.requests import JobChanges, parse_job
from muster_service.controllers.base import ControllerContext
from muster_service.controllers.ranking import LEVEL, corrected
from muster_service.controllers.runner import Controllers, controller_of
from muster_service.controllers.sweep_requests import matching
from muster_service.settings import Settings
from muster_service.store import (
    attempts,
    caps,
    changes,
    clusters,
    controlled,
    deletions,
    endings,
    expiry,
    queue,
    records,
    saved_files,
    submissions,
)
from muster_service.store.clusters import Member, Usage
from muster_service.store.errors import WrongState
from muster_service.store.search import Filters
from muster_workers.base.messages import Outcome
from muster_workers.data import curves
from muster_workers.metrics.intervals import difference
from muster_workers.metrics.means import Mean
from muster_workers.storage import Stored, open_storage
from muster_workers.storage.saved import SavedFile
from tests.support.reports import Report
from tests.support.scored_jobs import PARAMS, finish, score
from tests.support.store import at_once
from tests.support.waiting import until

BROKEN = JobError(code="user_code", message="It broke")


@pytest.fixture
def storage(tmp_path):
    return open_storage(str(tmp_path / "store"))


@pytest.fixture
def scheduler(store, tmp_path):
    """A function that gives a block in which controllers run, as they do in a scheduler."""

    async def run(stop):
        controllers = Controllers(
            ControllerContext(store.database, Settings(store=str(tmp_path / "store")), list, list)
        )
        while not stop.is_set():
            if await store.database.read(queue.has_dependants_to_settle):
                await store.database.write(queue.settle_dependants)
            controllers.update(await store.database.read(controlled.ready))
            await asyncio.sleep(0.02)

    @contextmanager
    def running():
        (thread := threading.Thread(target=asyncio.run, args=[run(stop := threading.Event())])).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    return running


def submit(store, kind, params, retry_of=None, **fields):
    request = parse_job({"kind": kind, "params": params, **fields})
    columns, earlier = submissions.request_columns(request), [retry_of] if retry_of else []
    return store.do(submissions.add, submissions.Submission(request, columns, NO_GANG, "a", earlier_jobs=earlier)).id


def sweep(store, count=3, matrix=None, metric=None, **fields):
    params = {"job": {"kind": "evaluate", "params": PARAMS}, "matrix": matrix or {"params.seed": [*range(count)]}}
    return submit(store, "sweep", params | {"metric": metric}, **fields)


def children(store, sweep_id, count=0):
    def listed():
        return store.do(records.page, Filters(parent=sweep_id), limit=1000).jobs[::-1]

    until(lambda: len(listed()) >= count or store.get(sweep_id).state.ended)
    return listed()


def ended(store, job_id):
    until(lambda: store.get(job_id).state.ended)
    return store.get(job_id)


def test_it_ranks_its_jobs_and_allows_for_every_pair(store, storage, scheduler):
    wrong = {0: range(100, 150), 1: range(10), 2: range(5, 15), 3: range(17), 4: range(20)}
    with scheduler():
        sweep_id = sweep(store, 6, name="tries", labels={"team": "x"}, priority=3, resources={"workers": 2})
        jobs = children(store, sweep_id, 6)
        assert [(job.name, job.labels, job.priority, job.resources.workers, job.parent) for job in jobs] == [
            (f"tries: seed={seed}", {"team": "x"}, 3, 2, sweep_id) for seed in range(6)
        ]
        assert store.heads() == [job.id for job in jobs]
        finish(store, jobs[5].id, None, error=BROKEN)
        until(lambda: store.get(sweep_id).progress == Progress(done=1, total=6, unit="jobs"))
        for seed, own in wrong.items():
            score(store, storage, jobs[seed].id, [number not in own for number in range(200)])
        result = SweepResult(**(job := ended(store, sweep_id)).result)
    assert (job.state, result.metric, result.better, result.best) == ("succeeded", "accuracy", "higher", result.rows[0])
    assert [(row.values["params.seed"], row.tied_with_best) for row in result.rows] == [
        *[(1, True), (2, True), (3, True)],  # By itself, the last of these has a p-value of 0.016.
        *[(4, False), (0, False), (5, None)],
    ]
    exact = [stats.binomtest(*counts).pvalue for counts in [(5, 10), (0, 7), (0, 10), (10, 60)]]
    assert [row.p_value for row in result.rows[1:5]] == pytest.approx(
        [min(each * math.comb(5, 2), 1) for each in exact]
    )
    rows = Report(list(controller_of("sweep").report(job)), job)
    assert [row[-1] for row in rows.rows["Ranking"][1:]] == [
        "best",
        *["tied with the best"] * 2,
        "worse",
        "worse",
        "failed",
    ]
    assert ("accuracy over seed" in rows.text, rows.rows["Failures"][1][-1]) == (True, "user_code: It broke")


def test_a_lower_metric_ranks_upwards_and_a_gate_takes_the_best(store, storage, scheduler):
    with scheduler():
        sweep_id, baseline = sweep(store, 2, metric="log_loss"), store.add(kind="evaluate", params=PARAMS)
        jobs = {"baseline": f"job://{baseline}", "candidate": f"job://{sweep_id}"}
        gates = [submit(store, "gate", jobs | each) for each in ({}, {"margin": 0.2}, {"metric": "wer"})]
        for job, right in zip(
            [baseline, *(each.id for each in children(store, sweep_id, 2))], (95, 50, 80), strict=True
        ):
            score(store, storage, job, np.arange(100) < right)
        failed, passed, refused = (ended(store, each) for each in gates)
    best = store.get(sweep_id).result["best"]
    assert (best["values"], failed.result["comparison"]["b"]) == ({"params.seed": 1}, best["job"])
    assert (failed.error.code, failed.result["verdict"]["finding"], passed.state) == (
        "check_failed",
        "worse",
        "succeeded",
    )
    assert (refused.error.code, "no metric 'wer'" in refused.error.message) == ("bad_input", True)
    assert "best of a sweep's 2 jobs" in Report(list(controller_of("gate").report(failed)), failed).text


def test_restarts_and_two_schedulers_at_once_double_no_job(store, scheduler):
    sweep_id = sweep(store, 150)
    for count in (1, 40):
        with scheduler():
            children(store, sweep_id, count)
    with scheduler(), scheduler():
        children(store, sweep_id, 150)
    assert [job.params["seed"] for job in store.do(records.page, kind="evaluate", limit=999).jobs] == [*range(150)][
        ::-1
    ]


def test_its_jobs_stay_within_the_cap_and_a_queue_full_of_its_dependents_does_not_stop_it(store, storage, scheduler):
    store.do(caps.put, Caps(owner="a", queued_jobs=2))
    with scheduler():
        sweep_id = sweep(store, 4)
        until(lambda: "cap of 2 queued jobs" in (store.get(sweep_id).waiting_reason or ""))
        first = children(store, sweep_id)
    assert len(first) == 2
    for job in first:
        score(store, storage, job.id, [1, 0])
    store.claim(store.add())  # Its end would make no room in the queue.
    store.add(after=[sweep_id]), store.add(after=[sweep_id])
    with scheduler():
        for count in (3, 4):
            jobs = children(store, sweep_id, count)
            assert len(jobs) == count
            score(store, storage, jobs[-1].id, [1, 0])
        assert ended(store, sweep_id).state == "succeeded"


def test_cancel_retry_and_delete_reach_its_jobs(store, storage, scheduler):
    with scheduler():
        first = sweep(store, 4)
        done, broken, running, waiting = (job.id for job in children(store, first, 4))
        score(store, storage, done, [1, 0]), finish(store, broken, None, error=BROKEN)
        fence = store.claim(running)
        with pytest.raises(WrongState, match=f"belongs to the sweep {first}"):
            store.do(deletions.delete, done)
        store.do(endings.cancel, first)
        assert [job.state for job in children(store, first)] == ["succeeded", "failed", "cancelled", "cancelled"]
        assert not store.heartbeat(fence)

        jobs = children(store, second := sweep(store, 4, retry_of=first), 4)
        assert [jobs[0].id, *(job.retry_of for job in jobs[1:])] == [done, broken, running, waiting]
        with pytest.raises(WrongState):
            store.do(deletions.delete, first)
        for job in jobs[1:]:
            score(store, storage, job.id, [0, 0])
        assert ended(store, second).result["best"]["job"] == done
    assert set(store.do(expiry.expired, -1)) == {first, second}
    assert [job.id for job in store.do(deletions.delete, first)] == [first, broken, running, waiting]
    assert store.get(done).parent == second
    needs_it = store.add(after=[done])
    with pytest.raises(WrongState, match=f"{needs_it} depends on job {done}"):
        store.do(deletions.delete, second)
    store.do(endings.cancel, needs_it), store.do(deletions.delete, second)
    assert [job.id for job in store.do(records.page, limit=9).jobs] == [needs_it]


def test_its_jobs_are_shared_and_expire_with_it_and_a_pinned_one_outlives_it(store, storage, scheduler):
    def change(job_id, **fields):
        store.do(changes.apply, job_id, JobChanges(**fields))

    store.do(clusters.heartbeat, Member("one", None, 0, 100), 600, Usage())
    change(sweep_id := sweep(store, 2, preemptible=False), shared_with=["b"])
    with scheduler():
        best, other = children(store, sweep_id, 2)
        score(store, storage, best.id, [1])
        assert (best.shared_with, best.preemptible, store.get(best.id).expires_at) == (["b"], False, None)
        score(store, storage, other.id, [0])
        assert ended(store, sweep_id).expires_at == store.get(best.id).expires_at is not None
    change(sweep_id, shared_with=[], pinned=True)
    assert [(job.shared_with, job.expires_at) for job in children(store, sweep_id)] == [([], None)] * 2
    with pytest.raises(WrongState, match="or its sweep is"):
        store.do(deletions.delete, other.id, deletions.Order(spares_pinned=True))
    change(best.id, pinned=True)
    for dry_run in (True, False):
        deleted = store.do(deletions.delete, sweep_id, deletions.Order(dry_run=dry_run))
        assert ([job.id for job in deleted], store.get(best.id).parent) == (
            [sweep_id, other.id],
            sweep_id if dry_run else None,
        )


def test_a_retry_takes_a_job_that_was_retried_by_hand_and_says_if_the_code_has_changed(store, storage, scheduler):
    def program(job_id, version, loss):
        logged = {f"grad_norm/{layer:02}": 1.0 for layer in range(60)} | {"val_loss": loss}
        table = pa.table([[0] * len(logged), list(logged), list(logged.values())], schema=curves.SCHEMA)
        stored, fence = storage.put(f"jobs/{job_id}/curves", curves.with_curves(table)), store.claim(job_id)
        file = SavedFile(origin="curves", name="metrics.parquet", rank=0, attempt=0, saved_ns=1, stored=stored)
        store.do(saved_files.record, fence, job_id, [file])
        store.do(attempts.publish, fence, Outcome({"code_sha256": version}), Progress())

    job = {"kind": "run", "params": {"code": "/train.py"}}
    params = {"job": job, "matrix": {"params.args": [["a"], ["b"]]}, "metric": "val_loss"}
    with scheduler():
        good, bad = children(store, first := submit(store, "sweep", params), 2)
        program(good.id, "old", 0.5), finish(store, bad.id, None, error=BROKEN)
        assert len(ended(store, first).result["warnings"]) == 1
        program(by_hand := submit(store, "run", bad.params, retry_of=bad.id), "fixed", 0.2)
        result = SweepResult(**ended(store, submit(store, "sweep", params, retry_of=first)).result)
    assert [(row.job, row.metrics["val_loss"]) for row in result.rows] == [(by_hand, 0.2), (good.id, 0.5)]
    assert ["different versions of the code" in each for each in result.warnings] == [True]


def test_a_row_of_other_samples_is_called_neither_worse_nor_tied(store, storage, scheduler):
    with scheduler():
        few, many = children(store, sweep_id := sweep(store, 2), 2)
        score(store, storage, few.id, np.arange(100) < 80)
        score(store, storage, many.id, np.arange(1000) < 700, data_sha256="more")
        assert [row["tied_with_best"] for row in ended(store, sweep_id).result["rows"]] == [True, None]


def test_a_dependant_is_submitted_while_the_sweep_makes_its_jobs(store, scheduler):
    store.do(caps.put, Caps(owner="a", gpus=1))  # so that both lock the owner's row
    with scheduler():
        sweep_id = sweep(store, 200)
        until(lambda: store.add(after=[sweep_id]) and len(children(store, sweep_id)) == 200)


def test_sharing_a_sweep_and_writing_its_jobs_reasons_do_not_deadlock(store, url, scheduler):
    with scheduler():
        sweep_id = sweep(store, 32)
        ids = [job.id for job in children(store, sweep_id, 32)]

    def work(other, number):
        for turn in range(20):
            if number:
                other.do(queue.set_waiting_reasons, dict.fromkeys(ids, f"number {turn}"))
            else:
                other.do(changes.apply, sweep_id, JobChanges(shared_with=[f"team{turn}"]))

    at_once(url, 2, work)
    assert store.get(ids[-1]).shared_with == ["team19"]


def test_a_field_that_the_matrix_replaces_may_be_anything(store):
    params = {"job": {"kind": "download", "params": {"urls": 1}}, "matrix": {"params.urls": [["https://a.example"]]}}
    assert title_of(store.get(submit(store, "sweep", params))) == "download over urls"


def test_it_fails_only_if_all_its_jobs_do_or_its_time_is_up(store, storage, scheduler):
    good, bad = store.add(), store.add()
    store.publish(store.claim(good), "w"), store.publish(store.claim(bad), error=BROKEN)
    with scheduler():
        mixed, lost = (
            sweep(store, matrix={"params.weights": [f"job://{each}/w", f"job://{bad}/x"]}) for each in (good, bad)
        )
        score(store, storage, children(store, mixed, 2)[0].id, [1])
        assert [row["state"] for row in ended(store, mixed).result["rows"]] == ["succeeded", "failed"]
        assert (store.get(mixed).state, ended(store, lost).error.code) == ("succeeded", "dependency_failed")

        for job in children(store, hopeless := sweep(store, 2), 2):
            finish(store, job.id, None, error=BROKEN)
        assert "None of its 2 jobs succeeded" in ended(store, hopeless).error.message
        children(store, late := sweep(store, 2, timeout_s=0.001), 2)
        assert store.do(attempts.fail_overdue) == 1
        assert [job.state for job in (store.get(late), *children(store, late))] == ["failed", "cancelled", "cancelled"]


def test_a_pattern_is_matched_once_its_job_has_succeeded(store, storage, scheduler):
    training = store.add()
    names = [
        "epoch10.pt",
        "epoch9.pt",
        "old/epoch1.pt",
        "step-2/a",
        "step-2/b",
        *(f"many/{each}" for each in range(1001)),
    ]
    storage.put(f"jobs/{training}/checkpoints/1/best.pt", b"")
    patterns = [("weights", "", "epoch*.pt"), ("model", "hf:", "step-*/"), ("weights", "", "checkpoints/*.pt")]
    patterns += [("weights", "", "epoch*.p"), ("weights", "", "many/*")]
    with scheduler():
        sweeps = [
            sweep(store, matrix={f"params.{field}": f"{form}job://{training}/{glob}"}) for field, form, glob in patterns
        ]
        assert store.get(sweeps[0]).waiting_reason == f"waiting for job {training} to succeed"
        artifacts = dict.fromkeys(names, Stored(key="a", size=1, sha256="0"))
        store.do(attempts.publish, store.claim(training), Outcome({}, artifacts), Progress())
        assert [[job.name for job in children(store, each, 1)] for each in sweeps[:3]] == [
            ["weights=epoch9.pt", "weights=epoch10.pt"],
            ["model=hf:step-2"],
            ["weights=checkpoints/best"],
        ]
        none, too_many = (ended(store, each).error.message for each in sweeps[3:])
    assert ("did you mean 'epoch9.pt'" in none, "1,001 jobs, which is over the limit" in too_many) == (True, True)
    assert children(store, sweeps[4]) == []


def test_of_equally_good_models_hardly_any_is_called_worse():
    rng, ones, missed = np.random.default_rng(0), np.ones(60), []
    for _ in range(200):
        means = sorted((Mean(rng.lognormal(size=60), ones) for _ in range(10)), key=lambda each: each.value)
        missed.append(any(corrected(difference(each, means[-1]).p_value, 10) <= LEVEL for each in means[:2]))
    assert np.mean(missed) <= LEVEL


@given(st.sets(st.integers(0, 10**20)))
def test_matches_come_in_the_order_of_their_numbers(numbers):
    assert matching("a/e*", [f"a/e{each}/w" for each in numbers]) == [f"a/e{each}" for each in sorted(numbers)]
