"""What the jobs page does while jobs, tokens and the network change under it."""

import re
from pathlib import Path

import httpx
import trustme
from playwright.sync_api import expect

from tests.support.browser import chromium, unreadable
from tests.support.jobs import ENDLESS, QUICK, running
from tests.support.nginx import nginx_server
from tests.support.site import png
from tests.support.waiting import until

PRINTING = """
import itertools, sys, time
from muster_workers import rank

if rank.is_main():
    for number in range(130):
        rank.save_artifact(f"file{number:03}.txt", str(number))
    print("start" + "x" * 70_000 + "end")
rank.barrier()
for number in itertools.count():
    print(f"line {number} of rank {rank.rank()}", flush=True)
    rank.progress(number, 10**6)
    time.sleep(0.02)
"""


def test_focus_choices_and_selections_survive_updates(page, service):
    client, labels = service.client, {"test": "focus"}
    job = running(client.netcheck(**ENDLESS, workers=1, name="the running one", labels=labels))
    page.goto(f"{service.url}/?label=test=focus")
    page.get_by_role("link", name="the running one").focus()
    page.evaluate("getSelection().selectAllChildren(document.querySelector('#list a'))")
    waiting = client.netcheck(workers=999, labels=labels)
    expect(page.get_by_role("row")).to_have_count(3)
    assert page.evaluate("[document.activeElement.text, String(getSelection())]") == ["the running one"] * 2

    page.get_by_label("State").focus()
    page.keyboard.press("ArrowDown")
    expect(page.get_by_role("row").filter(has_text=job.id)).to_have_count(0)
    expect(page.get_by_label("State")).to_be_focused()
    assert (page.get_by_label("State").input_value(), waiting.id in page.inner_text("#list")) == ("queued", True)
    page.evaluate("history.back()")
    expect(page.get_by_role("link", name="the running one")).to_be_visible()
    expect(page.get_by_label("State")).to_have_value("")

    page.get_by_label("Label").fill("test focus")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("as KEY=VALUE")
    expect(page.get_by_label("Label")).to_have_value("test focus")


def test_a_long_log_and_many_artifacts_of_a_job_that_is_then_cancelled(page, service, tmp_path):
    (tmp_path / "printing.py").write_text(PRINTING)
    job = service.client.run(tmp_path / "printing.py", workers=2, grace_s=0)
    after = service.client.netcheck(**QUICK, after=job)
    until(lambda: "line 99 of rank 0" in job.logs(rank=0))
    page.goto(job.page_url)
    log = page.locator("#log")
    assert ("xxxend" in log.inner_text(), "start" in log.inner_text()) == (True, False)
    expect(page.get_by_text("Only its end is shown")).to_be_visible()

    log.evaluate("log => log.scrollTo(0, 100)")
    page.evaluate("getSelection().selectAllChildren(document.querySelector('#summary'))")
    text, progress = log.inner_text(), page.inner_text("#progress")
    until(lambda: log.inner_text() != text and page.inner_text("#progress") != progress)
    assert (log.inner_text().startswith(text), log.evaluate("log => log.scrollTop")) == (True, 100)
    page.get_by_label("Rank").select_option("1")
    expect(log).not_to_contain_text("[rank 0]")
    expect(log).to_contain_text("[rank 1] line")

    states = []
    page.expose_function("note", states.append)
    page.evaluate("addEventListener('submit', () => note(document.querySelector('#summary .state').textContent))")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#summary .state")).to_have_text("cancelled")
    assert states == ["cancelling"]
    expect(page.get_by_text(re.compile(r"It was cancelled after [\d,]+/1,000,000"))).to_be_visible()
    assert ("The job was cancelled\n" in job.logs(), "lease" in job.logs()) == (True, False)
    with page.expect_download() as download:
        page.get_by_role("link", name="Save as a file").click()
    assert Path(download.value.path()).read_bytes() == job.read_artifact("report.html")
    page.get_by_role("link", name="All artifacts").click()
    expect(page.get_by_role("row")).to_have_count(133)

    page.goto(after.page_url)
    expect(page.locator("#error")).to_contain_text("dependency_failed")
    page.get_by_role("link", name=job.id).click()
    expect(page.get_by_role("heading", name="printing.py")).to_be_visible()


def test_open_pages_say_when_a_job_a_token_or_the_service_has_gone(page, service):
    alice, bob = service.member(), service.member()
    deleted, kept = (alice.client.netcheck(workers=999, name=name).cancel() for name in ("deleted", "kept"))
    assert deleted.artifacts() and kept.artifacts()  # noqa: PT018 (so their pages have stopped changing)
    page.goto(alice.client.sign_in_link(deleted))
    others = [page.context.new_page() for _ in range(2)]
    for other, url in zip(others, (kept.page_url, service.url), strict=True):
        other.goto(url)
    deleted.delete()
    expect(page.get_by_text("It was deleted by")).to_be_visible()
    service.client.admin.revoke_token(alice.token.id)
    for other in others:
        expect(other.get_by_text("Your token has been revoked")).to_be_visible()
        assert "kept" not in other.content().replace(kept.id, "")
        other.close()

    page.goto(deep_link := f"{service.url}/leaderboard?q=a%20b%26c&metric=f1")
    page.get_by_label("Token").fill(bob.token.secret)
    page.keyboard.press("Enter")
    expect(page).to_have_url(deep_link)
    page.context.new_page().goto(service.client.sign_in_link())
    expect(page.get_by_role("navigation")).to_contain_text("admin")

    hanging = []
    page.route("**/watch*", lambda route: hanging.append(route))
    expect(page.get_by_text("The service does not answer")).to_be_visible()
    page.unroute("**/watch*")
    expect(page.get_by_text("The service does not answer")).to_be_hidden()
    assert page.goto(f"{service.url}/no/such/page").status == 404
    expect(page.get_by_role("link", name="All jobs")).to_be_visible()
    assert service.http.get("/v1/no/such/route").headers["content-type"] == "application/problem+json"
    for elsewhere in ("//a.example", "/\\a.example", "https://a.example", "/jobs/\n"):
        signed = httpx.post(f"{service.url}/sign-in", params={"then": elsewhere}, data={"token": service.token})
        assert signed.headers["location"] == "/"


def test_behind_a_tls_proxy_a_download_is_listed_cancelled_and_fetched_from_s3(s3_service, site, tmp_path):
    member = s3_service.member()
    urls = [*(site.add("a.png", png(number)) for number in range(5)), "not a url"]
    job, waiting = member.client.download(urls=urls, max_failure_rate=1, workers=1), member.client.netcheck(workers=99)
    trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    proxy = f"""
        ssl_certificate {pem}; ssl_certificate_key {pem};
        location / {{
            proxy_pass {s3_service.url}; proxy_buffering off;
            proxy_set_header Host $http_host; proxy_set_header X-Forwarded-Proto $scheme;
        }}"""
    with nginx_server(tmp_path / "nginx", proxy, listen="ssl") as port, chromium() as browser:
        page = browser.new_page(ignore_https_errors=True, viewport={"width": 360, "height": 740})
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(f"https://localhost:{port}/jobs/{waiting.id}")
        page.get_by_label("Token").fill(member.token.secret)
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Cancel").click()
        expect(page.get_by_text("It was cancelled before it started")).to_be_visible()
        assert (page.url, [each["secure"] for each in page.context.cookies()]) == (
            f"https://localhost:{port}/jobs/{waiting.id}",
            [True],
        )

        page.get_by_role("link", name="Muster").click()
        expect(page.get_by_text("5 of 6 files")).to_be_visible()
        assert unreadable(page) == []
        page.get_by_role("link", name="and 5 more").click()
        expect(page.frame_locator("iframe").get_by_text("Errors").first).to_be_visible()
        assert [unreadable(frame) for frame in page.frames] == [[], []]
        with page.expect_download() as download:
            page.get_by_role("link", name="00000.tar").click()
        assert (download.value.suggested_filename, httpx.URL(download.value.url).port) == (
            "00000.tar",
            s3_service.s3.port,
        )
        assert Path(download.value.path()).read_bytes() == job.read_artifact("00000.tar")
