import gzip
import hashlib
import io
import json
import random
import tarfile
import time

import pytest

from tests.support.site import Site, png


def members(ended, name="00000.tar"):
    with tarfile.open(fileobj=io.BytesIO(ended.read(name))) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def replies(*statuses, **headers):
    """A page that answers with each status in turn, and with the last one from then on."""
    left = list(statuses)
    return lambda handler: handler.reply(left.pop(0) if left[1:] else left[0], b"body", **headers)


def test_shards_are_the_same_on_any_number_of_ranks(ranks, site):
    urls = [site.add(f"{number}.png", png(number)) for number in range(25)]
    one, three = (ranks.succeed("download", ranks=count, urls=urls, shard_size=10) for count in (1, 3))
    assert three.done_by_rank == [10, 10, 5]
    assert [site.hits_on(url) for url in urls] == [2] * 25
    for name in (f"0000{shard}.{kind}" for shard in range(3) for kind in ("tar", "parquet")):
        assert one.artifacts[name].sha256 == three.artifacts[name].sha256
    assert members(three, "00002.tar")["000024.png"] == png(24)
    assert (three.result["shards"], three.result["bytes"]) == (3, sum(len(png(number)) for number in range(25)))


def test_the_layout_is_img2datasets(ranks, site, tmp_path):
    large = random.Random(0).randbytes(3 * 2**20)
    urls = [
        site.add("a.JPEG", large),
        site.root + "/gone.png",
        site.add("b.json", b"[1]"),
        site.add("c.php?id=1", lambda handler: handler.reply(200, b"png", Content_Type="image/png")),
        site.add("empty", b""),
    ]
    (tmp_path / "m.csv").write_text("url,caption,label\n" + "".join(f"{url},café,007\n" for url in urls))
    ended = ranks.succeed("download", manifest=str(tmp_path / "m.csv"))
    found, rows = members(ended), ended.rows("00000.parquet")
    payloads = {"00000000.jpg": large, "00000002.data.json": b"[1]", "00000003.png": b"png", "00000004.bin": b""}
    assert list(found) == [each for name in payloads for each in (name, f"{name[:8]}.txt", f"{name[:8]}.json")]
    assert {name: found[name] for name in payloads} == payloads
    assert (found["00000000.txt"].decode(), json.loads(found["00000000.json"])) == ("café", rows[0])
    assert [row["url"] for row in rows] == urls
    assert (rows[0]["label"], rows[0]["sha256"]) == ("007", hashlib.sha256(large).hexdigest())
    assert [rows[1][name] for name in ("key", "status", "error_class", "error_message", "sha256")] == [
        *("00000001", "failed_to_download", "http_404", "HTTP 404 Not Found", None)
    ]
    stats = json.loads(ended.read("00000_stats.json"))
    assert (stats["count"], stats["successes"], stats["failed_to_download"]) == (5, 4, 1)


def test_each_row_is_stored_or_has_an_error_class(ranks, site):
    def cut_short(handler):
        handler.reply(200, b"half", Content_Length=8)
        handler.close_connection = True

    def drip(handler):
        handler.reply(200, Content_Length=100)
        for _ in range(100):
            handler.wfile.write(b".")
            time.sleep(0.05)

    def coded(body, coding="gzip"):
        return lambda handler: handler.reply(200, body, Content_Encoding=coding)

    signed = site.add("a%2Fb?sign=c%2Fd%3A%7E", b"body")
    expected = {
        site.add("flaky", replies(503, 500, 200)): (None, 3),
        site.add("limited", replies(429, 200, Retry_After=1)): (None, 2),
        site.add("moved", replies(302, Location=signed, Content_Security_Policy="x" * 9000)): (None, 1),
        site.add("loop", replies(302, Location="loop")): ("redirect", 11),
        site.add("zipped", coded(gzip.compress(b"bo") + gzip.compress(b"dy"), "x-gzip")): (None, 1),
        site.add("half-zipped", coded(gzip.compress(b"body")[:-9])): ("truncated", 4),
        site.add("brotli", coded(b"?", "br")): ("content_coding", 1),
        signed: (None, 2),
        site.add("caf%C3%A9%20x", b"body").replace("caf%C3%A9%20x", "café x"): (None, 0),
        site.add("gone", replies(404)): ("http_404", 1),
        site.add("down", replies(503)): ("http_503", 4),
        site.add("part", replies(206)): ("http_206", 1),
        site.add("cut", cut_short): ("truncated", 4),
        site.add("drip", drip): ("timeout", 4),
        site.add("local", replies(302, Location="file:///etc/passwd")): ("redirect", 1),
        "http://127.0.0.1:1/refused": ("connection", 0),
        **dict.fromkeys(["", "not a url", "file:///etc/passwd", "http://[bad", "http://"], ("bad_url", 0)),
    }
    ended = ranks.succeed("download", urls=list(expected), max_failure_rate=1, request_timeout_s=1)
    found = {row["url"]: (row["error_class"], site.hits_on(row["url"])) for row in ended.rows("00000.parquet")}
    assert found == expected
    assert {data for name, data in members(ended).items() if not name.endswith(".json")} == {b"body"}
    assert (ended.result["succeeded"], ended.result["errors"]["bad_url"]) == (6, 5)


def test_only_allowed_addresses_are_reached_even_by_redirect(ranks, site):
    with Site("127.0.0.2") as other:
        secret = other.add("secret", b"secret")
        urls = [secret, site.add("hop", replies(302, Location=secret))]
        assert ranks.run("download", urls=urls).result["errors"] == {"blocked_address": 2}
        assert "MUSTER_ALLOW_NETWORKS" in ranks.refuse("download", manifest=secret)
        assert not other.hits
    by_name = site.add("a", b"").replace("127.0.0.1", "localhost")
    assert ranks.run("download", urls=[by_name], allow=None).result["errors"] == {"blocked_address": 1}


def test_checksums_in_the_manifest_are_verified(ranks, site):
    url, sha256, md5 = site.add("a", b"x"), hashlib.sha256(b"x").hexdigest(), hashlib.md5(b"x").hexdigest()
    manifest = f"url,SHA256,md5\n{url},{sha256.upper()},{md5}\n{url},,\n{url},{md5},\n{url},,{sha256}\n"
    ended = ranks.succeed("download", manifest=site.add("m.csv", manifest.encode()), max_failure_rate=0.5)
    assert [row["error_class"] for row in ended.rows("00000.parquet")] == [None, None, "checksum", "checksum"]
    assert members(ended)["00000000.bin"] == b"x"


def test_too_many_failures_fail_the_job_but_keep_its_work(ranks, site):
    ended = ranks.run("download", urls=[site.add("a", b"a"), site.root + "/x", site.root + "/y"])
    assert ended.error.code == "too_many_failures"
    assert "2 of 3 rows failed" in ended.error.message
    assert "http_404" in ended.error.message
    assert (ended.result["succeeded"], members(ended)["00000000.bin"]) == (1, b"a")


def test_a_retry_refetches_only_shards_with_rows_worth_another_try(ranks, site):
    urls = [site.add("good", b"a"), site.add("gone", replies(404)), site.add("later", replies(*[503] * 4, 200))]
    first = ranks.run("download", urls=urls, shard_size=1)
    second = ranks.run("download", urls=urls, shard_size=1, retry_of=first)
    assert (first.result["succeeded"], second.result["succeeded"]) == (1, 2)
    assert list(map(site.hits_on, urls)) == [1, 1, 5]
    assert all(second.id in stored.key for stored in second.artifacts.values())
    assert members(second)["00000.bin"] == b"a"


@pytest.mark.parametrize(("content", "words"), [("url\n", "no rows"), ("a,b\n1,2\n", "no column 'url'")])
def test_a_useless_manifest_is_named(ranks, tmp_path, content, words):
    (tmp_path / "m.csv").write_text(content)
    assert words in ranks.refuse("download", manifest=(tmp_path / "m.csv").as_uri())


def test_a_missing_manifest_is_named_without_its_secrets(ranks, site):
    assert "/no/such.csv" in ranks.refuse("download", manifest="/no/such.csv")
    message = ranks.refuse("download", manifest=site.root.replace("//", "//me:hunter2@") + "/m.csv?sign=hunter2")
    assert message == f"Cannot fetch {site.root.replace('//', '//me:***@')}/m.csv?sign=***: HTTP 404 Not Found"
