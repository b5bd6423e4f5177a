import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
import jsonschema
import pytest

import muster
from tests.support.jobs import ENDLESS, QUICK, running
from tests.support.problems import problem
from tests.support.servers import Proxy
from tests.support.waiting import until

NETCHECK = {"kind": "netcheck", "params": QUICK, "resources": {"workers": 1}}
PARKED = NETCHECK | {"resources": {"workers": 999}}


def test_the_local_token_is_sent_to_no_other_server(service, site, monkeypatch):
    monkeypatch.setenv("MUSTER_HOME", str(service.home.path))
    assert muster.Client().cluster().total.cpus == 4
    seen = []
    site.pages["/v1/cluster"] = lambda handler: (seen.append(handler.headers["Authorization"]), handler.reply(401))
    with pytest.raises(muster.Unauthorized):
        muster.Client(site.root).cluster()
    assert seen == [None]


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", "/v1/jobs", b'{"kind": "analyse", "params": {}}', 422, "did you mean 'analyze'?"),
        ("POST", "/v1/jobs", b'{"kind": "analyze", "params": {"modle": "x"}}', 422, "did you mean 'model'?"),
        ("POST", "/v1/jobs", b'{"kind": "download", "params": {"manifest": "job://x/y"}}', 422, "no job 'x'"),
        ("POST", "/v1/jobs", b"{not json", 422, "not valid JSON"),
        ("POST", "/v1/jobs", b"[" * 100_000, 422, "nested more than 32 deep"),
        ("POST", "/v1/jobs", b"", 422, "must be an object"),
        ("POST", "/v1/jobs", b" " * (17 * 2**20), 413, "16 MiB"),
        ("POST", "/v1/jobs", json.dumps(NETCHECK | {"resources": {"workers": 4097}}), 422, "4096"),
        ("POST", "/v1/jobs", json.dumps({"kind": "download", "params": {"urls": ["x"] * 100_001}}), 422, "100000"),
        ("POST", "/v1/uploads?name=big", b" " * (9 * 2**20), 413, "limit of 8 MiB"),
        ("POST", "/v1/uploads?name=../x", b"x", 422, "without a folder"),
        ("POST", "/v1/uploads", json.dumps({"name": "x", "size": 2**40, "sha256": "0" * 64}), 422, "50 GiB"),
        ("POST", "/v1/tokens", b'{"owner": "a", "scopes": ["sumbit"]}', 422, "did you mean 'submit'?"),
        ("POST", "/v1/tokens", b'{"owner": "admin"}', 422, "need the admin scope"),
        ("GET", "/v1/jobs?state=runing", None, 422, "did you mean 'running'?"),
        ("GET", "/v1/jobs?cursor=x", None, 422, "cursor"),
        ("GET", "/v1/jobs/x?wait=61", None, 422, "wait"),
        ("GET", "/v1/jobs/x", None, 404, "no job 'x'"),
        ("GET", "/v1/jobs/x/logs", None, 404, "no job 'x'"),
        ("GET", "/v1/nothing", None, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_are_problems_that_name_the_cause(service, method, path, body, status, words):
    assert words in problem(service.http.request(method, path, content=body), status)


def test_the_openapi_document_describes_requests_and_replies(service):
    document = service.http.get("/openapi.json").json()
    submit = document["paths"]["/v1/jobs"]["post"]

    def is_valid(value, part):
        return jsonschema.Draft202012Validator(document | part["content"]["application/json"]["schema"]).is_valid(value)

    assert is_valid(PARKED, submit["requestBody"])
    assert not is_valid(PARKED | {"kind": "analyze"}, submit["requestBody"])
    assert is_valid(service.http.post("/v1/jobs", json=PARKED).json(), submit["responses"]["201"])


def test_a_dry_run_shows_the_choice_and_stores_nothing(client):
    job = client.dry_run({"kind": "netcheck", "params": {}, "labels": {"dry": "run"}})
    assert (job.resources.workers, job.params["iterations"]) == (4, 10)
    assert client.jobs(label="dry") == []
    with pytest.raises(muster.BadRequest):
        client.dry_run(NETCHECK | {"after": ["nobody"]})


def test_twenty_posts_with_one_key_make_one_job(service):
    def post(key, body=PARKED | {"labels": {"test": "key"}}):
        return service.http.post("/v1/jobs", json=body, headers={"Idempotency-Key": key})

    with ThreadPoolExecutor(20) as threads:
        replies = list(threads.map(post, ["abc", '"abc"'] * 10))
    [job] = service.client.jobs(label="test=key")
    assert {(reply.status_code, reply.json()["id"]) for reply in replies} == {(201, job.id)}
    assert job.id in problem(post("abc", PARKED), 422)


def test_a_submit_whose_reply_is_lost_is_retried_and_makes_one_job(service):
    with closing(Proxy(httpx.URL(service.url).port)) as proxy:
        proxy.cut_reply_after = 1
        job = muster.Client(f"http://127.0.0.1:{proxy.port}", service.token).submit(
            PARKED | {"labels": {"test": "lost"}}
        )
        assert proxy.cut_reply_after is None
    assert [each.id for each in service.client.jobs(label={"test": "lost"})] == [job.id]


def test_listings_page_newest_first(service):
    ids = [service.client.submit(PARKED | {"labels": {"test": "pages"}}).id for _ in range(5)]
    query = {"label": "test=pages", "state": "queued", "kind": "netcheck", "limit": 3}
    first = service.http.get("/v1/jobs", params=query).json()
    second = service.http.get("/v1/jobs", params=query | {"cursor": first["next_cursor"]}).json()
    assert [job["id"] for job in first["jobs"] + second["jobs"]] == ids[::-1]
    assert second["next_cursor"] is None


def test_many_long_polls_block_nobody_and_end_with_the_job(service):
    job = service.client.submit(PARKED)
    with pytest.raises(muster.WaitTimeout):
        job.wait(timeout=0.2)
    with ThreadPoolExecutor(30) as threads:
        polls = [threads.submit(service.http.get, f"/v1/jobs/{job.id}?wait=60") for _ in range(30)]
        assert service.client.submit(NETCHECK).wait().result.correct
        assert not any(poll.done() for poll in polls)
        job.cancel()
        assert {poll.result(timeout=20).json()["state"] for poll in polls} == {"cancelled"}
    with pytest.raises(muster.JobCancelled):
        job.wait()


def test_artifacts_page_and_are_verified_and_deleted_with_their_job(service, tmp_path):
    job = service.client.submit(NETCHECK).wait()
    path = f"/v1/jobs/{job.id}/artifacts"
    first = service.http.get(path, params={"limit": 1}).json()
    second = service.http.get(path, params={"cursor": first["next_cursor"]}).json()
    assert [each["name"] for each in first["artifacts"] + second["artifacts"]] == [
        "logs.txt",
        "report.html",
        "result.json",
    ]
    assert "did you mean 'result.json'?" in problem(service.http.get(f"{path}/results.json"), 404)
    problem(service.http.get(f"{path}/..%2F..%2F..%2F..%2F..%2Ftoken"), 404)

    stored = Path(second["artifacts"][1]["uri"].removeprefix("file://"))
    stored.write_bytes(stored.read_bytes().replace(b"true", b"TRUE"))
    with pytest.raises(muster.CorruptArtifact):
        job.save_artifacts(tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["logs.txt", "report.html"]
    with pytest.raises(muster.CorruptArtifact):
        job.read_artifact("result.json")

    job.delete()
    assert not (service.home.path / "store/jobs" / job.id).exists()
    with pytest.raises(muster.NotFound):
        job.refresh()


def test_a_running_job_can_be_neither_deleted_nor_retried(client):
    job = running(client.netcheck(**ENDLESS, workers=1))
    until(lambda: job.refresh().progress.done > 0)
    for action in (job.delete, job.retry):
        with pytest.raises(muster.Conflict):
            action()
