import io
import math
import random
import tarfile
import time
import unicodedata
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom
from yarl import URL

from muster_service.gangs.throughput import Throughput
from muster_workers.base.meter import Reading
from muster_workers.kinds.download.failure_counter import is_clearly_exceeded
from muster_workers.kinds.download.names import UniqueNames
from muster_workers.kinds.download.redaction import redacted_url
from muster_workers.kinds.download.tars import TarWriter, header
from muster_workers.net.cookies import Cookies
from muster_workers.net.credentials import HostHeaders
from muster_workers.net.errors import from_response
from muster_workers.net.rate_limit import RateLimit
from muster_workers.net.urls import parse_url
from muster_workers.storage import Upload, layout


@given(st.lists(st.tuples(st.text("019.az", min_size=1, max_size=30), st.integers(0, 11_000))))
def test_a_tar_is_byte_for_byte_what_tarfile_writes(members):
    ours, theirs = io.BytesIO(), io.BytesIO()
    writer = TarWriter(Upload("", ours.write), lambda: None)
    with tarfile.open(fileobj=theirs, mode="w") as tar:
        for name, size in members:
            info = tarfile.TarInfo(name)
            info.size = size
            assert writer.add(name, size, [b"x" * size]) == tar.offset + 512
            tar.addfile(info, io.BytesIO(b"x" * size))
    writer.finish()
    assert ours.getvalue() == theirs.getvalue()


@pytest.mark.parametrize("size", [8**11 - 1, 8**11, 2**40])
def test_a_header_holds_any_size(size):
    assert tarfile.TarFile(fileobj=io.BytesIO(header("a.bin", size))).firstmember.size == size


STEPS = st.sampled_from(["a", "A", "a_", "é", "e\u0301", "..", "", "a-1", "a.", "x" * 300]) | st.text(max_size=4)


@given(st.lists(st.lists(STEPS, min_size=1, max_size=5), max_size=12))
def test_file_names_are_safe_and_never_collide(wanted):
    names = UniqueNames()
    given = [names.give(steps, str(key)) for key, steps in enumerate(wanted)]
    folded = {unicodedata.normalize("NFC", name).casefold() for name in given}
    assert len(folded) == len(wanted)
    assert not any(other.startswith(f"{name}/") for name in folded for other in folded)
    for name in given:
        assert len(layout.artifact_key("job", 1, name).encode()) < 1024
        assert max(len(step.encode()) for step in name.split("/")) <= 255


@given(st.text("ab/.%2F?&=:@é [#", max_size=12))
def test_a_url_is_sent_alike_by_the_quick_way_and_the_slow(path):
    assert str(parse_url(f"http://a.test/{path}")) == str(parse_url(f"HTTP://A.test/{path}"))


@pytest.mark.parametrize(
    ("first", "then", "sent"),
    [
        ("http://a.test/", "https://a.test/", {"A": "1"}),
        ("https://a.test:8443/", "https://a.test:8443/b", {"A": "1"}),
        ("https://a.test/", "https://b.test:81/", {"B": "2"}),
        ("https://a.test/", "http://a.test/", {}),
        ("https://a.test/", "https://a.test:8443/", {}),
        ("https://a.test/", "https://cdn.a.test/", {}),
        ("https://b.test/", "https://b.test/", {}),
    ],
)
def test_which_headers_go_with_a_request(first, then, sent):
    assert HostHeaders({"a.test": {"A": "1"}, "b.test:81": {"B": "2"}}).for_request(URL(then), URL(first)) == sent


def run_against(refuses, requests, latency_s):
    """Seconds taken and requests refused. A reply is known only `latency_s` after its request."""
    rate_limit, now, on_the_way, refused = RateLimit(slowed_to=64), 0.0, [], 0
    for _ in range(requests):
        while on_the_way and on_the_way[0][0] <= now:
            rate_limit = rate_limit.after_refusal(now, min(on_the_way.pop(0)[1], 2000), 1, 0)
        rate_limit = rate_limit.with_slot(now, 2000)
        now = max(now, rate_limit.latest_slot)
        if refuses(now):
            refused += 1
            on_the_way.append((now + latency_s, rate_limit.rate))
    return now, refused


@pytest.mark.parametrize("limit", [2, 10, 100])
@pytest.mark.parametrize("latency_s", [0, 0.05, 0.2])
def test_the_pace_settles_near_a_hosts_limit(limit, latency_s):
    accepted = []

    def refuses(now):
        if passes := len(accepted) < limit or accepted[-limit] < now - 1:
            accepted.append(now)
        return not passes

    seconds, refused = run_against(refuses, 5000, latency_s)
    assert refused < 5000 * 0.15
    assert len(accepted) / seconds > limit * 0.6


def test_stray_refusals_cost_little_speed():
    rng = random.Random(0)
    seconds, _ = run_against(lambda _: rng.random() < 0.01, 20_000, 0.05)
    assert 20_000 / seconds > 500


@given(st.floats(0.01, 0.9), st.integers(1, 400), st.floats(0, 1))
def test_a_job_within_its_rate_is_all_but_never_stopped(most_rate, begun, share):
    """At worst each shard is all good or all bad, and the bad ones among those begun are binomial."""
    bad = math.ceil(begun * share)
    if is_clearly_exceeded(most_rate, bad * 1000, begun * 1000, rows=10**9, shard_size=1000):
        assert binom.sf(bad - 1, begun, most_rate) < 1e-9


def test_a_hopeless_job_is_stopped_after_a_few_shards():
    assert is_clearly_exceeded(0.25, 19_900, 20_000, rows=10**9, shard_size=1000)
    assert not is_clearly_exceeded(1, 10**6, 10**6, rows=10**6, shard_size=1000)
    assert [is_clearly_exceeded(0, failed, 1000, rows=10**6, shard_size=1000) for failed in (99, 100)] == [False, True]


def test_speed_and_time_left_leave_out_reused_work():
    throughput = Throughput()
    throughput.record(0, Reading(total=1000, unit="files"))
    assert throughput.progress(0).remaining_s is None
    throughput.record(0, Reading(done=510, skipped=500, bytes=10**6, total=1000, unit="files"))
    throughput.record(1, Reading(done=30, bytes=3 * 10**6, total=1000, unit="files"))
    progress = throughput.progress(2)
    assert (progress.done, progress.per_s, progress.bytes_per_s, progress.remaining_s) == (540, 20, 2 * 10**6, 23)
    throughput.record(1, Reading(done=30, bytes=15 * 10**6, bytes_due=5 * 10**6, total=1000, unit="files"))
    progress = throughput.progress(14)
    assert (progress.per_s, progress.remaining_s) == (0, 5)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"RateLimit": '"resolvers";r=0;t=280'}, 280),
        ({"RateLimit": '"resolvers";r=10;t=280'}, 0),
        ({"RateLimit": '"resolvers";r=0;t=280', "Retry-After": "7"}, 7),
        ({"Retry-After": "{asctime}"}, 100),
        ({"Retry-After-Ms": "20000", "Retry-After": "60"}, 20),
        ({"Retry-After-Ms": "soon", "Retry-After": "60"}, 60),
    ],
)
def test_a_host_may_ask_for_a_pause_in_several_ways(headers, seconds):
    asctime = time.asctime(time.gmtime(time.time() + 100))
    headers = {name: value.format(asctime=asctime) for name, value in headers.items()}
    error = from_response(SimpleNamespace(status=429, reason="", headers=headers))
    assert error.retry_after_s == pytest.approx(seconds, abs=2)


@pytest.mark.parametrize(
    "url",
    [
        "https://a.test/get?id=1BxiMVs0XRA5nFMdKvBdBZjgmUUqptlbs74OgvE2upms&export=download",
        "https://a.test/w/index.php?title=Special:Redirect/file/A_cat_on_a_mat.jpg&width=300",
        "https://a.test/search?keyword=cats&author=me&zipcode=10001&fit=crop%2Cfaces%2Centropy#a-long-section-title",
        "https://a.test/@me/cat@2x.png",
        "https://a.test/resize?url=https%3A%2F%2Fb.test%2Fa.jpg%3Fw%3D2",
        "s3://bucket/a?token=b@c",
    ],
)
def test_an_ordinary_url_keeps_its_meaning_in_a_dataset(url):
    assert redacted_url(url) == url


@pytest.mark.parametrize(
    "template",
    [
        "https://a.test/a?X-Amz-Credential={}&X-Amz-Expires=3600&X-Amz-Signature={}",
        "https://a.test/a?id=1BxiMVs0XRA5nFMdKvBdBZjgmUUqptlbs74OgvE2upms&s={}&sid={}#access_token={}",
        "https://a.test/a b?userkey={}",
        "https://{}@a.test/a",
        "https://a.test/archive/https://me:{}@b.test/a.jpg",
        "https://a.test/https%3A%2F%2Fb.test%2Fa.jpg%3Ftoken%3D{}",
    ],
)
def test_a_urls_secrets_alone_are_hidden_in_a_dataset(template):
    assert redacted_url(template.replace("{}", "9f86d081884c7d659a2feaa0c55ad015")) == template.replace("{}", "***")


@pytest.mark.parametrize(
    ("url", "sent"),
    [("http://www.a.test/", "own=1; wide=2"), ("http://cdn.www.a.test/", "wide=2"), ("http://b.test/", None)],
)
def test_a_cookie_goes_only_to_its_host_or_domain(url, sent):
    cookies, headers = Cookies(), {}
    set_cookies = ["own=1", "wide=2; Domain=a.test", "foreign=3; Domain=b.test", "all=4; Domain=test"]
    cookies.take(set_cookies, URL("http://www.a.test/"))
    cookies.add_to(headers, URL(url))
    assert sorted(headers.get("Cookie", "").split("; ")) == (sent or "").split("; ")
