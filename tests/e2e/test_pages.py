"""The jobs page, in Chromium and over plain HTTP."""

import re
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from muster_service.pages import tickets
from tests.support.browser import chromium
from tests.support.jobs import ENDLESS, QUICK
from tests.support.reports import HOSTILE


@pytest.fixture
def page(service):
    """Signed in by the link that `muster serve` printed. It must ask for nothing elsewhere, and show no alert."""
    with chromium() as browser:
        page, asked, trouble = browser.new_page(), [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", trouble.append)
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else trouble.append(dialog))
        page.goto(re.search(r"Jobs page +(\S+)", service.output.read_text())[1])
        assert page.url == f"{service.url}/"
        yield page
        assert ([url for url in asked if not url.startswith((service.url, "data:"))], trouble) == ([], [])


def signed_in(service, secret):
    browser = httpx.Client(base_url=service.url)
    assert browser.post("/sign-in?then=//elsewhere.example", data={"token": secret}).headers["location"] == "/"
    return browser


def test_a_job_is_watched_cancelled_and_read_without_a_reload(page, service):
    client, labels = service.client, {"test": "page"}
    page.get_by_label("Label").fill("test=page")
    page.get_by_label("Kind").select_option("netcheck")
    expect(page.get_by_text("No job matches")).to_be_visible()
    job = client.netcheck(**ENDLESS, workers=1, name=HOSTILE, labels=labels)
    next_job = client.netcheck(**QUICK, workers=1)
    expect(page.get_by_role("row")).to_have_count(2)
    page.get_by_role("link", name=HOSTILE).click()
    expect(page.get_by_text(re.compile(r"calls/s, .* left"))).to_be_visible()
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#status .state")).to_have_text("cancelled")
    expect(page.locator("#log")).to_contain_text("The job was cancelled")
    with page.expect_download() as download:
        page.get_by_role("link", name="logs.txt").click()
    assert Path(download.value.path()).read_text() == job.logs()

    page.goto(next_job.page_url)
    report = page.frame_locator("iframe")
    expect(report.get_by_role("img", name="Bus bandwidth by size")).to_be_visible()
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(report.locator("body").evaluate("body => getComputedStyle(body).backgroundColor"))
    assert len(backgrounds) == 2

    stored = next(each for each in next_job.artifacts() if each.name == "report.html")
    script = "<script>top.document.title = 'owned'</script><img src=x onerror=alert(1)>".ljust(stored.size)
    Path(stored.uri.removeprefix("file://")).write_text(script)  # as a job that runs code could
    for path in ("", "/report", "/artifacts/report.html"):
        assert page.goto(next_job.page_url + path).ok
        assert page.title() != "owned"

    page.goto(next_job.page_url)
    page.get_by_role("button", name="Sign out").click()
    page.goto(job.page_url)
    page.get_by_label("Token").fill(service.token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name=HOSTILE)).to_be_visible()


def test_pages_keep_to_the_tokens_owner_and_scopes(either):
    alice, bob = either.member(), either.member()
    job = alice.client.netcheck(workers=999)
    hers, his = (signed_in(either, each.token.secret) for each in (alice, bob))
    reader = signed_in(either, either.member("read", owner=alice.owner).token.secret)
    cancel = f"/jobs/{job.id}/cancel"
    assert (job.id in hers.get("/").text, job.id in his.get("/").text) == (True, False)
    assert [each.post(cancel).status_code for each in (his, reader)] == [404, 403]
    for foreign in ({"Origin": "http://127.0.0.1:1"}, {"Sec-Fetch-Site": "same-site"}):
        assert hers.post(cancel, headers=foreign).status_code == 403
    assert (hers.get("/v1/jobs").status_code, job.refresh().state) == (401, "queued")
    assert hers.post(cancel).status_code == 303

    assert [each.name for each in job.artifacts()] == ["logs.txt", "report.html", "result.json"]  # it never ran
    for path in ("", "/report", "/logs", "/artifacts/result.json"):
        path = f"/jobs/{job.id}{path}"
        statuses = [each.get(path, follow_redirects=True).status_code for each in (hers, alice.http, his)]
        assert [*statuses, httpx.get(either.url + path).status_code] == [200, 200, 404, 401]
    assert "sandbox" in hers.get(f"/jobs/{job.id}/report").headers["content-security-policy"]
    assert "did you mean" in hers.get("/?kind=analyse").text
    either.client.admin.revoke_token(alice.token.id)
    assert hers.get("/").status_code == 401


def test_only_a_fresh_and_true_link_signs_in(service):
    fresh = tickets.for_a_link(service.token, 60)
    links = [
        fresh,
        tickets.for_a_link(service.token, -1),
        tickets.for_a_link("another", 60),
        f"x{fresh}",
        "\0",
        service.token,
    ]
    links += signed_in(service, service.token).cookies.values()  # a session cannot renew itself
    statuses = [httpx.get(f"{service.url}/sign-in", params={"ticket": each}).status_code for each in links]
    assert statuses == [303] + [401] * 6
    assert "The token is wrong" in httpx.post(f"{service.url}/sign-in", data={"token": "wrong"}).text
