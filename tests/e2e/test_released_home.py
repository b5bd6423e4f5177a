"""The shared service starts on a copy of a home that the first release wrote."""

import hashlib
import json
import sqlite3
from contextlib import closing

import pytest

import muster
from muster.wire.requests import parse_job
from tests.released import V1
from tests.released.write_home import OWNER, SECRET
from tests.support.waiting import until

SEEN = json.loads((V1 / "seen.json").read_text())
IDS = {each["job"]["name"] or each["job"]["kind"]: each["job"]["id"] for each in SEEN}


@pytest.fixture
def owner(service):
    with muster.Client(service.url, SECRET) as client:
        yield client


def holds(now, then):
    """A later release may add fields."""
    if isinstance(then, dict):
        return all(name in now and holds(now[name], each) for name, each in then.items())
    return len(now) == len(then) and all(map(holds, now, then)) if isinstance(then, list) else now == then


def test_every_job_opens_whole(owner):
    assert len(IDS) == 8
    for seen in SEEN:
        job = owner.job(seen["job"]["id"])
        assert holds(job.info.model_dump(mode="json"), seen["job"])
        assert job.logs() == seen["logs"]
        stored = {each.name: hashlib.sha256(job.read_artifact(each.name)).hexdigest() for each in job.artifacts()}
        assert stored == seen["artifacts"]
        if seen["job"]["result"]:
            assert holds(job.result.model_dump(mode="json"), json.loads(job.read_artifact("result.json")))


def test_tokens_caps_labels_and_uploads_are_kept(owner):
    assert (owner.whoami().owner, owner.whoami().caps.queued_jobs) == (OWNER, 50)
    assert owner.jobs(label={"team": "vision"})[-1].id == IDS["download"]
    assert sorted(each.uri.rpartition("/")[2] for each in owner.uploads()) == ["program.py", "urls.csv"]


def test_its_jobs_can_be_searched_and_ranked(owner):
    evaluation = owner.job(IDS["evaluate"])
    [table] = until(
        lambda: [each for each in owner.leaderboard(limit=99) if evaluation.id in {row.job for row in each.rows}]
    )
    assert (table.metric, table.better, table.rows[0].value) == (
        "accuracy",
        "higher",
        evaluation.result.metrics["accuracy"],
    )
    assert evaluation.id in {job.id for job in owner.jobs(q=evaluation.params["model"].upper())}


def test_retries_reuse_its_plans_commits_and_checkpoints(owner):
    old = [owner.job(IDS[kind]) for kind in ("download", "evaluate", "run")]
    download, evaluation, run = (job.wait(120) for job in [each.retry() for each in old])
    assert download.read_artifact("dataset.json") == old[0].read_artifact("dataset.json")
    assert "Unit 0 reused" in download.logs()
    assert "Unit 0 reused" in evaluation.logs()
    assert evaluation.result.predictions_sha256 == old[1].result.predictions_sha256
    assert owner.compare(old[1], evaluation).samples == 3
    assert run.result.returns == [2]


def test_a_request_that_uses_nothing_new_is_stored_as_that_release_stored_it():
    """Or else it could not run the job after a rollback. So a new field is left out while it has its default."""
    with closing(sqlite3.connect(f"{(V1 / 'home/muster.db').as_uri()}?immutable=1", uri=True)) as database:
        requests = [json.loads(text) for (text,) in database.execute("SELECT request FROM requests")]
    assert len(requests) == len(SEEN)
    assert [parse_job(each).model_dump(mode="json") for each in requests] == requests
