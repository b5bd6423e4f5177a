"""Sharing a job, its usage, and tidying up."""

import json
import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

import muster
from tests.support.jobs import QUICK, blocking
from tests.support.problems import problem


def test_one_teams_download_serves_another_until_it_is_unshared(service, site, command):
    alice, bob = service.member(), service.member()
    rows = site.add("rows.csv", b"question,answer,said\na,b,b\nc,d,e\n")
    data = alice.client.download(urls=[rows.replace("//", "//me:hunter2pass@")], format="files", workers=1).wait(120)
    [name] = [each.name for each in data.artifacts() if each.name.endswith(".csv")]

    def evaluation(**options):
        return bob.client.evaluate("recorded:said", "text-generation", f"{data.uri}/{name}", workers=1, **options)

    assert f"shared with {bob.owner}" in command("share", data.id, bob.owner, token=alice.token.secret).stdout
    assert evaluation().wait(120).result.metrics["exact_match"] == 0.5
    seen = bob.client.job(data.id)
    assert data.id in command("jobs", "--shared", token=bob.token.secret).stdout
    assert b"hunter2" not in b"".join(
        [str(seen.info).encode(), *(seen.read_artifact(each.name) for each in seen.artifacts())]
    )
    assert list(bob.http.delete("/v1/jobs?kind=download&shared=true").json()["kept"]) == [data.id]

    blocker = blocking(service.client, cpus_per_worker=4)
    queued = evaluation()
    with pytest.raises(muster.Conflict, match=r"^Another owner's job depends"):
        data.delete()
    with pytest.raises(muster.MusterError, match="did you mean"):
        data.unshare(bob.owner + "x")
    assert "shared with nobody" in command("unshare", data.id, token=alice.token.secret).stdout
    with pytest.raises(muster.NotFound):
        seen.refresh()
    with pytest.raises(muster.BadRequest, match="there is no job"):
        evaluation()
    assert ("no longer shared" in queued.refresh().error.message, blocker.refresh().state) == (True, "running")
    data.delete()


def test_deleting_by_filters_spares_what_it_should_and_leaves_the_usage(service, command):
    member, other = service.member(), service.member()
    started, as_member = datetime.now(UTC), {"token": member.token.secret}
    ran, foreign = (each.client.netcheck(**QUICK, workers=2, labels={"old": "x"}).wait(120) for each in (member, other))
    unended, pinned, *many = (member.client.netcheck(workers=999, labels={"old": "x"}) for _ in range(54))
    for job in (pinned, *many):
        job.cancel()
    command("pin", pinned.id, **as_member)
    assert pinned.artifacts()  # which waits for its last files
    command("edit", ran.id, "--name", "renamed", "--label", "new=y", **as_member)
    assert (ran.refresh().name, ran.labels) == ("renamed", {"old": "x", "new": "y"})
    assert ran.stored_bytes == sum(each.size for each in ran.artifacts())
    [before] = member.client.usage().owners
    assert 0 < before.cpu_s <= 2 * (ran.finished_at - ran.started_at).total_seconds() + 0.01
    assert (before.owner, before.gpu_s, before.stored_bytes >= ran.stored_bytes) == (member.owner, 0, True)

    for mistake in ([], [ran.id, "--state", "failed"], ["--older-than", "30"]):
        command("delete", *mistake, **as_member, status=2)
    assert "give a filter" in problem(member.http.delete("/v1/jobs/", follow_redirects=True), 422)
    assert member.client.delete_jobs(older_than=timedelta(days=1)).deleted == []
    assert "would be deleted" in command("delete", ran.id, "--dry-run", **as_member).stdout
    assert "Would delete 53 jobs" in command("delete", "--label", "old", "--dry-run", **as_member).stdout
    done = json.loads(command("delete", "--label", "old", "--json", **as_member).stdout)
    assert (len(done["deleted"]), list(done["kept"])) == (53, [pinned.id, unended.id])
    assert ([job.id for job in member.client.jobs()], foreign.refresh().state) == ([pinned.id, unended.id], "succeeded")
    assert not (service.home.path / "store/jobs" / ran.id).exists()
    assert f"It was deleted by {member.owner}" in problem(member.http.get(f"/v1/jobs/{ran.id}/logs"), 404)
    assert "deleted" not in problem(other.http.get(f"/v1/jobs/{ran.id}"), 404)

    [after] = json.loads(command("usage", "--since", "1h", "--json", **as_member).stdout)["owners"]
    assert (after["cpu_s"], after["stored_bytes"]) == (before.cpu_s, pinned.refresh().stored_bytes)
    assert member.client.usage(until=started).owners[0].cpu_s == 0
    assert {member.owner, other.owner} <= {line.split()[0] for line in command("usage").stdout.splitlines()}
    with pytest.raises(muster.Forbidden):
        member.client.usage(owner=other.owner)


def test_the_pages_show_usage_and_pins_and_give_a_reader_no_button(service, page):
    alice, bob = service.member(), service.member()
    job = alice.client.netcheck(**QUICK, workers=1).wait(120).share("*")
    waiting = alice.client.netcheck(workers=999, name="<b>hers</b>")
    page.goto(alice.client.sign_in_link(job))
    page.get_by_role("button", name="Pin").click()
    expect(page.locator("#stored")).to_contain_text("pinned")
    page.get_by_role("link", name="Usage").click()
    expect(page.locator("#waiting")).to_contain_text(re.compile("<b>hers</b>.*cannot fit", re.DOTALL))
    expect(page.locator("#used td").first).to_have_text(alice.owner)
    page.goto(bob.client.sign_in_link(job))
    expect(page.locator("#facts")).to_contain_text("everybody")
    expect(page.locator("main button")).to_have_count(0)
    page.goto(f"{service.url}/usage")
    assert not re.search(f"{alice.owner}|{waiting.id}|hers<", page.content().replace("Others<", ""))
    page.goto(service.url)
    page.get_by_label("With shared jobs").check()
    expect(page.locator(f"#job-{job.id}")).to_contain_text(alice.owner)
    job.delete()
    page.goto(job.page_url)
    expect(page.locator("main")).to_contain_text(f"It was deleted by {alice.owner}")
