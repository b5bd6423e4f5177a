"""The jobs page, in Chromium and over plain HTTP."""

import hmac
import re
import time
import webbrowser
from pathlib import Path

import httpx
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.jobs import ENDLESS, QUICK
from tests.support.reports import HOSTILE
from tests.support.waiting import until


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


def test_muster_open_signs_in_once_and_as_its_own_token(service, command, monkeypatch):
    alice, opened = service.member(), []
    hers, other = alice.client.netcheck(workers=999), service.client.netcheck(workers=999)
    monkeypatch.setattr(webbrowser, "open", opened.append)
    link = command("open", hers.id, token=service.member("read", owner=alice.owner).token.secret).stdout.strip()
    assert opened == [link]
    browser = httpx.Client(follow_redirects=True)
    assert (browser.get(link).url, httpx.get(link).status_code) == (hers.page_url, 401)
    assert browser.get(other.page_url).status_code == 404
    assert browser.post(f"{hers.page_url}/cancel").status_code == 403
    assert browser.post(f"{service.url}/v1/sign-in-links").status_code == 401

    unused = alice.client.sign_in_link()
    service.client.admin.revoke_token(alice.token.id)
    assert httpx.get(unused).status_code == 401
    output = service.output.read_text()
    assert [each for each in ("ticket", service.token, *browser.cookies.values()) if each in output] == []


def test_nothing_but_a_new_link_is_a_link(service):
    signed = f".{int(time.time()) + 60}"
    released = f"{signed}.{hmac.digest(f'link {service.token}'.encode(), signed.encode(), 'sha256').hex()}"
    links = [released, "\0", service.token, *signed_in(service, service.token).cookies.values()]
    assert [httpx.get(f"{service.url}/sign-in", params={"ticket": each}).status_code for each in links] == [401] * 4
    assert "The token is wrong" in httpx.post(f"{service.url}/sign-in", data={"token": "wrong"}).text


def test_signing_out_ends_every_copy_of_that_ticket_and_no_other(service):
    browser, elsewhere = (signed_in(service, service.token) for _ in range(2))
    copy = httpx.Client(base_url=service.url, cookies=dict(browser.cookies))
    assert copy.get("/").status_code == 200
    browser.post("/sign-out")
    assert [each.get("/").status_code for each in (copy, elsewhere)] == [401, 200]


def test_back_shows_nothing_after_a_sign_out_or_a_revocation(service):
    member = service.member()
    job = member.client.netcheck(workers=999).cancel()
    paths = [f"/jobs/{job.id}{each}" for each in ("", "/report", "/logs", "/artifacts/report.html")]
    for path in (*paths, "/v1/jobs", f"/v1{paths[-1]}", "/v1/jobs/none"):
        assert member.http.get(path).headers["cache-control"] == "no-store"

    def shown(expression):
        return devtools.send("Runtime.evaluate", {"expression": expression})["result"].get("value")

    with chromium(back_forward_cache=True) as browser:
        for signs_out in (True, False):
            page = browser.new_page()
            devtools = page.context.new_cdp_session(page)
            for url in (member.client.sign_in_link(), *(service.url + path for path in (*paths, "/"))):
                page.goto(url)
            if signs_out:
                page.get_by_role("button", name="Sign out").click()
                expect(page.get_by_label("Token")).to_be_visible()
            else:
                service.client.admin.revoke_token(member.token.id)
            for path in ["/"] * signs_out + paths[::-1]:
                shown("window.left = true; history.back()")
                until(
                    lambda path=path: (
                        shown("!window.left && location.pathname + document.title") == f"{path}Sign in - Muster"
                    )
                )


def test_the_apis_own_page_needs_no_other_host(page, service):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(f"{service.url}/docs")
    expect(page.locator('[data-path="/v1/jobs"]')).to_have_count(3)
    assert [url for url in asked if not url.startswith((service.url, "data:"))] == []
