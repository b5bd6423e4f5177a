"""Several owners on one service: tokens, scopes, caps, confinement and secrets."""

import json
import re

import httpx
import pytest
import torch
import torchvision

import muster
from tests.support.files import write_files
from tests.support.jobs import ENDLESS, MODELS, QUICK, running, waits_because
from tests.support.problems import problem

NETCHECK = {"kind": "netcheck", "params": QUICK, "resources": {"workers": 1}}
PARKED = NETCHECK | {"resources": {"workers": 999}}


def routes(service):
    paths = httpx.get(f"{service.url}/openapi.json").json()["paths"]
    return [(method.upper(), path) for path in paths for method in paths[path] if path.startswith("/v1")]


def test_every_route_refuses_no_token_a_wrong_scope_and_another_owner(service):
    alice, bob, revoked = service.member(), service.member("read", "submit", "code"), service.member("admin")
    service.client.admin.revoke_token(revoked.token.id)
    job = alice.client.submit(NETCHECK).wait()
    upload = alice.http.post("/v1/uploads?name=a.txt", content=b"a").json()
    names = {
        "id": job.id,
        "other": job.id,
        "name": "result.json",
        "sha256": upload["sha256"],
        "number": 0,
        "owner": alice.owner,
    }
    without = {
        "read": service.member("submit", "code", owner=alice.owner),
        "submit": service.member("read", "code", owner=alice.owner),
        "admin": service.member("read", "submit", "code", owner=alice.owner),
    }
    assert len(routes(service)) >= 20
    for method, template in routes(service):
        path = template.format(**names)
        for header in ("", "Bearer", "Bearer wrong", f"Basic {service.token}", f"Bearer {revoked.token.secret}"):
            reply = bob.http.request(method, path, headers={"Authorization": header}, content=b"{not json")
            problem(reply, 401)
            assert reply.headers["www-authenticate"] == "Bearer"
        scope = "admin" if re.match("/v1/(tokens|caps)", path) else "read" if method == "GET" else "submit"
        scope = "read" if path == "/v1/sign-in-links" else scope
        if path != "/v1/whoami":
            assert f"`{scope}` scope" in problem(without[scope].http.request(method, path), 403)
        reply = bob.http.request(method, path)
        if "{" in template:
            problem(reply, 403 if scope == "admin" else 404)
        else:
            assert not re.search(f"{job.id}|{alice.owner}|{upload['sha256']}", reply.text)
    assert job.refresh().read_artifact("result.json")
    assert [each.uri for each in alice.client.uploads()] == [upload["uri"]]
    assert [each.id for each in service.client.jobs(owner=alice.owner)] == [job.id]
    write_files(service.home.path / "store/jobs" / job.id / "checkpoints/1", {f"{names['name']}.pt": "hers"})
    own = [(method, path) for method, path in routes(service) if re.match(r"/v1/(jobs|uploads)/\{", path)]
    job.share(bob.owner)
    for method, template in own:
        reply = bob.http.request(method, template.format(**names))
        if "/uploads/" in template or method != "GET":
            problem(reply, 404 if "/uploads/" in template else 403)
        else:
            assert reply.status_code == alice.http.get(template.format(**names)).status_code != 404
            problem(service.member().http.get(template.format(**names)), 404)
    job.unshare(bob.owner)
    assert {bob.http.request(method, template.format(**names)).status_code for method, template in own} == {404}
    for method, template in sorted(own, key=lambda route: route[0] == "DELETE"):  # so Bob's 404 was for being Bob
        reply = alice.http.request(method, template.format(**names))
        assert reply.status_code != 404, (method, template)
        if template.endswith("/retry"):
            alice.client.job(reply.json()["id"]).wait()
    assert {httpx.get(service.url + path).status_code for path in ("/healthz", "/readyz", "/docs")} == {200}
    assert service.home.token_file.stat().st_mode & 0o777 == 0o600


def test_a_request_cannot_name_another_owners_job_or_upload(service):
    alice, bob = service.member(), service.member()
    key = {"Idempotency-Key": "the same"}
    theirs = alice.http.post("/v1/jobs", json=PARKED, headers=key).json()["id"]
    assert bob.http.post("/v1/jobs", json=PARKED, headers=key).json()["owner"] == bob.owner
    upload = alice.http.post("/v1/uploads?name=a.txt", content=b"a").json()
    for fields, words in [
        ({"manifest": f"job://{theirs}/logs.txt"}, "there is no job"),
        ({"urls": ["x"], "after": [theirs]}, "there is no job"),
        ({"manifest": upload["uri"]}, "has no complete upload"),
    ]:
        with pytest.raises(muster.BadRequest, match=words):
            bob.client.download(**fields)
    described = {"name": "a.txt", "size": 1, "sha256": upload["sha256"]}
    assert [each.http.post("/v1/uploads", json=described).json()["complete"] for each in (alice, bob)] == [True, False]
    with pytest.raises(muster.Forbidden):
        bob.client.jobs(owner=alice.owner)
    with pytest.raises(muster.Forbidden):
        bob.client.delete_upload(upload["uri"], owner=alice.owner)


def test_a_token_from_creation_to_revocation(service, command):
    secret = command("token", "create", "carol", "--scope", "read,code", "--name", "laptop").stdout.strip()
    assert "read, code" in command("whoami", token=secret).stdout
    listed = command("token", "list", "--json").stdout
    [token] = [each for each in json.loads(listed) if each["owner"] == "carol"]
    assert (token["name"], token["revoked_at"]) == ("laptop", None)
    assert secret not in listed
    stored = b"".join(file.read_bytes() for file in service.home.path.glob("muster.db*"))
    assert (token["id"].encode() in stored, secret.encode() in stored) == (True, False)
    command("token", "revoke", token["id"])
    with pytest.raises(muster.Unauthorized, match="revoked"):
        muster.Client(service.url, secret).jobs()


def test_code_needs_its_scope_also_in_a_retry(service):
    coder = service.member("read", "submit", "code")
    plain = service.member(owner=coder.owner)
    own_code = {"model": "python:nets:cnn", "code": coder.client.upload(MODELS / "nets.py")}
    for params in (own_code, {"model": "hf:some/repo", "trust_remote_code": True}):
        with pytest.raises(muster.Forbidden, match="`code` scope"):
            plain.client.analyze(**params)
    with pytest.raises(muster.Forbidden, match="code"):
        plain.client.check("exported:https://a.test/model.pt2")
    with pytest.raises(muster.Forbidden, match=r"mbpp runs the model's output.*`code` scope"):
        plain.client.evaluate("hf:some/repo", "lm-eval", task_args={"tasks": ["mbpp"]})
    ended = coder.client.analyze(**own_code, workers=999).cancel()
    with pytest.raises(muster.Forbidden, match="`code` scope"):
        plain.client.job(ended.id).retry()
    assert ended.retry().state == "queued"


@pytest.mark.model_libraries
def test_paths_are_confined_at_submit_on_the_rank_and_in_an_admins_retry(service, tmp_path):
    member = service.member()
    assert member.client.whoami().paths == [str(service.allowed), f"/teams/{member.owner}"]
    (tmp_path / "private.txt").write_text("private words\n")
    link = service.allowed / f"{member.owner}.txt"
    link.symlink_to(tmp_path / "private.txt")
    for path in (tmp_path / "private.txt", link, service.home.token_file, "/teams/other/x", "s3://bucket/key"):
        request = {"kind": "download", "params": {"manifest": str(path)}}
        assert "MUSTER_ALLOW_PATHS" in problem(member.http.post("/v1/jobs", json=request), 403)

    (service.allowed / "table.csv").write_text(f"image,label\n{link.name},0\n")
    weights = service.allowed / "resnet.pt"
    torch.save(torchvision.models.resnet18().state_dict(), weights)
    job = member.client.evaluate(
        "torchvision:resnet18", "image-classification", service.allowed / "table.csv", weights=weights, workers=1
    )
    assert job.params["data"] == str(service.allowed / "table.csv")  # read in place
    with pytest.raises(muster.JobFailed, match="outside the places"):
        job.wait()
    again = service.client.job(job.id).retry()
    with pytest.raises(muster.JobFailed, match="outside the places"):
        again.wait()
    assert again.owner == member.owner


def test_on_s3_an_allowed_bucket_does_not_open_the_store_in_it(s3_service):
    member, bucket = s3_service.member(), s3_service.bucket
    s3_service.s3.client().put_object(Bucket=bucket, Key="lists/urls.txt", Body=b"x\n")
    job = member.client.download(f"s3://{bucket}/lists/urls.txt", max_failure_rate=1, workers=2).wait()
    for uri in (job.artifacts()[0].uri, f"s3://{bucket}/lists/../muster/x", f"s3://{bucket}2/urls.txt"):
        with pytest.raises(muster.Forbidden):
            member.client.download(uri)


def test_caps_bound_what_an_owner_runs_and_queues_and_nobody_else(service, command):
    member = service.member()
    command("caps", "set", member.owner, "--cpus", 1, "--queued-jobs", 1)
    with pytest.raises(muster.BadRequest, match="cap of 1 CPUs"):
        member.client.netcheck(workers=2, cpus_per_worker=0.01)
    first = running(member.client.netcheck(**ENDLESS))
    assert first.resources.workers == 1
    second = member.client.submit(NETCHECK)
    waits_because(second, "cap of 1 CPUs")
    with pytest.raises(muster.OverCap, match="cap of 1 queued jobs"):
        member.client.submit(NETCHECK)
    assert service.member().client.submit(NETCHECK).wait().result.correct
    assert second.refresh().state == "queued"
    first.cancel()
    assert second.wait().result.correct
    assert member.owner in [each.owner for each in service.client.admin.caps()]
    service.client.admin.set_caps(member.owner)
    assert member.owner not in [each.owner for each in service.client.admin.caps()]


def test_setting_one_cap_keeps_the_others_and_only_put_replaces_them(service, command):
    member = service.member()

    def caps():
        return member.client.whoami().caps.model_dump(exclude={"owner"}, exclude_none=True)

    command("caps", "set", member.owner, "--gpus", 8)
    command("caps", "set", member.owner, "--queued-jobs", 500)
    service.client.admin.set_caps(member.owner, cpus=1.5)
    for mistake in ([], ["--gpus", "many"]):
        command("caps", "set", member.owner, *mistake, status=2)
    assert caps() == {"cpus": 1.5, "gpus": 8, "queued_jobs": 500}
    command("caps", "set", member.owner, "--gpus", "none", "--cpus", 0)
    assert caps() == {"cpus": 0, "queued_jobs": 500}
    command("caps", "set", member.owner, "--weight", 2.5, "--max-priority", -1, "--memory-gb", 8)
    assert caps() == {"cpus": 0, "queued_jobs": 500, "weight": 2.5, "max_priority": -1, "memory_gb": 8}
    service.http.put(f"/v1/caps/{member.owner}", json={"gpus": 1})
    assert caps() == {"gpus": 1}
    command("caps", "clear", member.owner)
    assert caps() == {}


def test_secrets_reach_the_job_and_nothing_that_is_shown(service, site):
    member, logins = service.member("read", "submit", "code"), []
    code = f"""
import os
def build(link, env):
    print(link, link.rpartition("=")[2], env["KEY"], os.environ["MY_API_KEY"], {service.token!r})
    raise ValueError(link + " " + env["KEY"])
"""
    url = site.add(
        "leaky.py?Signature=s1gn3d-and-sealed",
        lambda h: (logins.append(h.headers["Authorization"]), h.reply(200, code.encode())),
    )
    url = url.replace("//", "//me:hunter2pass@")
    arguments = {"link": url, "env": {"KEY": "an-env-value"}}
    job = member.client.analyze("python:leaky:build", code=url, model_args=arguments, name=member.token.secret)
    with pytest.raises(muster.JobFailed, match="ValueError"):
        job.wait()
    assert logins == ["Basic bWU6aHVudGVyMnBhc3M="]
    retried = job.retry(workers=999).cancel()
    refused = member.http.post("/v1/jobs", json={"kind": "download", "params": {"manifest": "x", url: 1, "urls": url}})
    paths = "/v1/jobs", f"/v1/jobs/{job.id}", f"/v1/jobs/{retried.id}"
    shown = [
        *(member.http.get(path).raise_for_status().text for path in paths),
        *(job.read_artifact(name).decode() for name in ("logs.txt", "report.html", "result.json")),
        *(job.logs(), refused.text, service.output.read_text()),
    ]
    assert len(job.artifacts()) == 3
    assert "leaky.py?Signature=***" in problem(refused, 422)
    secrets = f"hunter2pass|s1gn3d|an-env-value|the-services-own|{member.token.secret}|{service.token}"
    assert not re.findall(secrets, "".join(shown))
    assert "leaky.py?Signature=*** *** *** *** ***" in job.logs()
