"""`dedupe`, `exclude`, `min_size` and `max_aspect_ratio`, beside a loop over plain sets."""

import base64
import hashlib
import io
import json
import tarfile
import uuid
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muster_workers.base.failures import StorageFailed
from muster_workers.kinds.download.curation import Curation
from muster_workers.kinds.download.planning import scanning
from muster_workers.storage import layout, open_storage
from tests.support.images import IMAGES, image_table
from tests.support.reports import HOSTILE, Report
from tests.support.site import png, replies

FORMATS = ["webdataset", "files", "parquet"]


def by_plain_sets(urls, contents, dedupe, excluded):
    """Return each row's error class, and the number of the row that it is a duplicate of."""
    first_with_url, first_with_content, fates = {}, {}, []
    for row, url in enumerate(urls):
        if url not in contents:
            fates.append(("bad_url", None))
        elif dedupe and (first := first_with_url.setdefault(url, row)) != row:
            fates.append(("duplicate_url", fates[first][1] if fates[first][0] == "duplicate_content" else first))
        elif contents[url] is None:
            fates.append(("http_404", None))
        elif contents[url] in excluded:
            fates.append(("excluded", None))
        elif dedupe == "content" and (first := first_with_content.setdefault(contents[url], row)) != row:
            fates.append(("duplicate_content", first))
        else:
            fates.append((None, None))
    return fates


def rows_of(ended):
    return [row for name in sorted(ended.artifacts) if name[5:] == ".parquet" for row in ended.rows(name)]


def fates_of(ended):
    numbers = {key: number for number, key in enumerate(ended.column("key"))}
    return [(row["error_class"], numbers.get(row.get("duplicate_of"))) for row in rows_of(ended)]


def files_of(ended):
    """Return every file that the dataset holds, in order, without trusting its `status` column."""
    tars = [ended.members(name) for name in sorted(ended.artifacts) if name.endswith(".tar")]
    in_tars = [data for members in tars for name, data in members.items() if not name.endswith(".json")]
    plain = [ended.read(name) for name in ended.column("payload_name") if name in ended.artifacts]
    assert len(plain) == sum(name.startswith("files/") for name in ended.artifacts)
    return in_tars + plain + [row["payload"] for row in rows_of(ended) if row.get("payload") is not None]


def unlisted_objects(ranks, ended):
    stored = {each.key for each in open_storage(ranks.store).walk(layout.attempts_folder(ended.id))}
    return {key for key in stored - {each.key for each in ended.artifacts.values()} if not key.endswith(".begun")}


def parquet_of(path, files):
    pq.write_table(pa.table({"image": [{"bytes": file, "path": None} for file in files]}), path)
    return str(path)


@settings(max_examples=25)
@given(
    pages=st.lists(st.none() | st.integers(0, 5), min_size=8, max_size=8),
    picks=st.lists(st.integers(0, 8), min_size=5, max_size=24),
    excluded=st.sets(st.integers(0, 7), max_size=3),
    dedupe=st.sampled_from(["content", "url", None]),
    options=st.fixed_dictionaries(
        {"shard_size": st.integers(2, 9), "ranks": st.integers(1, 3), "format": st.sampled_from(FORMATS)}
    ),
)
def test_dedupe_and_exclude_agree_with_plain_sets(ranks, site, tmp_path, pages, picks, excluded, dedupe, options):
    contents = {site.add("a.bin", replies(404) if page is None else b"%d" % page): page for page in pages}
    urls = [[*contents, "no url"][pick] for pick in picks]
    exclude = parquet_of(tmp_path / "test.parquet", [b"%d" % page for page in excluded]) if excluded else []
    ended = ranks.succeed("download", urls=urls, dedupe=dedupe, exclude=exclude, max_failure_rate=1, **options)
    expected = by_plain_sets(urls, contents, dedupe, excluded)
    assert fates_of(ended) == expected
    assert files_of(ended) == [b"%d" % contents[url] for url, (fate, _) in zip(urls, expected, strict=True) if not fate]
    assert [site.hits_on(url) for url in contents] == [url in urls if dedupe else urls.count(url) for url in contents]
    reasons = Counter(fate for fate, _ in expected if fate not in (None, "bad_url", "http_404"))
    assert (ended.result["filtered_by"], ended.result["filtered"]) == (reasons, reasons.total())
    assert ended.column("status").count("filtered") == reasons.total()
    assert (ended.result["not_tried"], unlisted_objects(ranks, ended)) == (0, set())


def crawl(site):
    urls = [site.add(f"{number}.png", png(number % 7)) for number in range(14)]
    return [*urls, *urls[5:9], site.add("last.png", png(20))]


@pytest.mark.parametrize("format", FORMATS)
def test_the_bytes_are_the_same_on_any_number_of_ranks_and_after_a_fault(ranks, site, tmp_path, monkeypatch, format):
    def revise_once(curation, *arguments, revise=Curation._revise):
        if next(calls) > 1:
            raise StorageFailed("the disk broke")
        return revise(curation, *arguments)

    params = {"urls": crawl(site), "shard_size": 4, "format": format, "resize": 4, "dedupe": "content"}
    params |= {"exclude": parquet_of(tmp_path / "test.parquet", [png(2)])}
    one, three = (ranks.succeed("download", **params, ranks=count) for count in (1, 3))
    job_id, calls = uuid.uuid4().hex, iter(range(99))
    with monkeypatch.context() as broken:
        broken.setattr(Curation, "_revise", revise_once)
        ranks.refuse("download", "storage", **params, job_id=job_id)
    site.hits.clear()
    resumed = ranks.succeed("download", **params, job_id=job_id, attempt=2, ranks=2)
    assert one.hashes() == three.hashes() == resumed.hashes()
    assert one.result["filtered_by"] == {"duplicate_content": 6, "duplicate_url": 4, "excluded": 2}
    assert (site.hits, unlisted_objects(ranks, resumed)) == ({}, set())
    assert one.column("original_sha256")[:7] == [hashlib.sha256(png(number)).hexdigest() for number in range(7)]


def test_urls_are_compared_across_the_runs_of_a_long_manifest(ranks, site, tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "PIECE_ROWS", 3)
    contents = {site.add("a", b"%d" % number): number for number in range(9)}
    urls = [list(contents)[number * number % 9] for number in range(22)]
    pq.write_table(pa.table({"url": urls}), tmp_path / "m.parquet", row_group_size=5)
    ended = ranks.succeed("download", manifest=str(tmp_path / "m.parquet"), dedupe="url", shard_size=2, ranks=2)
    assert fates_of(ended) == by_plain_sets(urls, contents, "url", set())


@pytest.mark.parametrize("format", FORMATS)
def test_a_retry_gives_what_one_good_run_would(ranks, site, tmp_path, format):
    urls = [site.add("late.png", replies(404)), *crawl(site)]
    test_set = parquet_of(tmp_path / "test.parquet", [png(3)])
    params = {"urls": urls, "shard_size": 4, "format": format, "dedupe": "content", "exclude": test_set}
    first = ranks.succeed("download", **params, output=str(out := tmp_path / "out"))
    site.pages[urls[0].removeprefix(site.root)] = png(6)
    site.hits.clear()
    second = ranks.succeed("download", **params, output=str(out), retry_of=first, ranks=2)
    assert (site.hits.total(), fates_of(first)[7], fates_of(second)[7]) == (1, (None, None), ("duplicate_content", 0))
    assert second.hashes() == ranks.succeed("download", **params).hashes()
    assert {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()} == set(second.artifacts)

    parquet_of(test_set, [png(4)])
    site.hits.clear()
    third = ranks.succeed("download", **params, retry_of=second, ranks=2)
    assert [row for row, url in enumerate(urls) if site.hits_on(url)] == [4]
    assert third.hashes() == ranks.succeed("download", **params).hashes()
    assert "other params" in ranks.refuse("download", **params, output=str(out))


@pytest.mark.parametrize("filter", [{"min_size": 8}, {"dedupe": "content"}])
def test_a_host_that_now_sends_a_placeholder_cannot_empty_the_output(ranks, site, tmp_path, filter):
    params = {"urls": [site.add("a.png", image) for image in IMAGES[:3]], "format": "files", "output": str(tmp_path)}
    ranks.succeed("download", **params, **filter)
    site.pages = dict.fromkeys(site.pages, png(0, (1, 1)))
    assert "which this job did not get" in ranks.refuse("download", **params, **filter)
    assert {path.read_bytes() for path in (tmp_path / "files").iterdir()} == set(IMAGES[:3])


def test_a_resized_dataset_without_its_originals_hashes_cannot_be_excluded(ranks, site, tmp_path):
    urls = [site.add("a.png", IMAGES[0])]
    ranks.succeed("download", urls=urls, resize=4, output=str(tmp_path))
    pq.write_table(pq.read_table(table := tmp_path / "00000.parquet").drop_columns("original_sha256"), table)
    assert "kept no hash of their originals" in ranks.refuse("download", urls=urls, exclude=str(tmp_path))


def test_images_are_judged_by_their_sides_before_resizing(ranks, site):
    sides = [(10, 10), (9, 12), (12, 9), (10, 25), (26, 10), (10, 26), (3, 30)]
    urls = [site.add("a.png", png(0, size)) for size in sides]
    ended = ranks.succeed("download", urls=urls, min_size=10, max_aspect_ratio=2.5, resize=4, max_failure_rate=0)
    small, oblong = "too_small", "aspect_ratio"
    assert ended.column("error_class") == [None, small, small, None, oblong, oblong, small]
    assert ended.column("error_message")[1] == "its shorter side has 9 pixels, and `min_size` is 10"
    assert [ended.result[name] for name in ("succeeded", "filtered", "failed", "errors")] == [2, 5, 0, {}]
    stats = json.loads(ended.read("00000_stats.json"))
    assert (stats["successes"], stats["filtered"], stats["failed_to_download"]) == (2, 5, 0)
    site.hits.clear()
    retried = ranks.succeed("download", urls=urls, min_size=10, max_aspect_ratio=2.5, resize=4, retry_of=ended)
    assert (retried.hashes(), site.hits) == (ended.hashes(), {})


def test_repeated_urls_do_not_dilute_the_failure_rate(ranks, site):
    urls = [site.add("gone", replies(404)), site.add("a", b"a")] * 10
    assert "1 of 2 rows failed" in ranks.refuse("download", "too_many_failures", urls=urls, dedupe="url")


def test_an_evaluation_does_not_take_filtered_rows_for_missing_ones(ranks, site, tmp_path, cnn):
    rows = "".join(f"{site.add('a.png', image)},1\n" for image in [*IMAGES[:4], IMAGES[0]])
    manifest = site.add("m.csv", f"url,label\n{rows}".encode())
    download = ranks.succeed("download", manifest=manifest, dedupe="content", output=str(tmp_path / "out"))
    for data in (f"job://{download.id}", str(tmp_path / "out" / "00000.tar")):
        result = ranks.succeed("evaluate", **cnn[0], data=data).result
        assert (result["samples"], result["missing_from_source"]) == (4, 0)
        assert not [warning for warning in result["warnings"] if "did not get" in warning]


def class_folders(folder, images, **_):
    for split, chosen in {"test": images, "train": IMAGES[3:5]}.items():
        for number, image in enumerate(chosen):
            (folder / split / str(number)).mkdir(parents=True)
            (folder / split / str(number) / "a.png").write_bytes(image)
    return {"data": str(folder), "split": "test"}


def tars(folder, images, **_):
    for number, image in enumerate(images):
        with tarfile.open(folder / f"{number}.tar", "w") as tar:
            (member := tarfile.TarInfo("a.png")).size = len(image)
            tar.addfile(member, io.BytesIO(image))
    return str(folder)


def table_of_urls(folder, images, site, **_):
    (folder / "test.csv").write_text("label,url\n" + "".join(f"1,{site.add('a', image)}\n" for image in images))
    return str(folder / "test.csv")


def images_beside_dead_links(folder, images, **_):
    pq.write_table(pa.table({"url": ["http://127.0.0.1:1/a"] * len(images), "image": images}), folder / "a.parquet")
    return str(folder / "a.parquet")


def data_uris(folder, images, **_):
    rows = ({"image": f"data:image/png;base64,{base64.b64encode(image).decode()}"} for image in images)
    (folder / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(folder / "test.jsonl")


def table_of_paths(folder, images, **_):
    return image_table(folder, images)["data"]


def resized_download(folder, images, site, ranks):
    return "job://" + ranks.succeed("download", urls=[site.add("a", image) for image in images], resize=3).id


def tar_of_a_resized_download(folder, images, site, ranks):
    return resized_download(folder, images, site, ranks) + "/00000.tar"


def clips_with_transcripts(folder, images, **_):
    (folder / "1" / "2").mkdir(parents=True)
    (folder / "1" / "2" / "1-2.trans.txt").write_text("1-2-0 ONE\n1-2-1 TWO\n")
    for number, image in enumerate(images):
        (folder / "1" / "2" / f"1-2-{number}.flac").write_bytes(image)
    return str(folder)


def tar_with_two_kinds_of_member(folder, images, **_):
    with tarfile.open(folder / "0.tar", "w") as tar:
        for name, image in zip(["0.jpg", "0.mp4"], images, strict=True):
            (member := tarfile.TarInfo(name)).size = len(image)
            tar.addfile(member, io.BytesIO(image))
    return str(folder / "0.tar")


def two_columns_and_a_list(folder, images, **_):
    pq.write_table(pa.table({"photo": images[:1], "others": [[{"bytes": images[1]}]]}), folder / "a.parquet")
    return str(folder / "a.parquet")


def coco(folder, images, **_):
    listed = [{"id": number, "file_name": f"{number}.png", "width": 8, "height": 8} for number in range(len(images))]
    for each, image in zip(listed, images, strict=True):
        (folder / each["file_name"]).write_bytes(image)
    boxes = [{"id": 1, "image_id": 0, "category_id": 1, "bbox": [0, 0, 1, 1]}]
    content = {"images": listed, "annotations": boxes, "categories": [{"id": 1, "name": "cat"}]}
    (folder / "instances.json").write_text(json.dumps(content))
    return str(folder / "instances.json")


def urls_beside_a_column_named_like_a_suffix(folder, images, site, **_):
    (folder / "test.csv").write_text("image_url,pt\n" + "".join(f"{site.add('a', each)},gato\n" for each in images))
    return str(folder / "test.csv")


def same_resizing_as_plain_files(folder, images, site, ranks):
    urls = [site.add("a", image) for image in images]
    ranks.succeed("download", urls=urls, resize=5, format="files", output=str(folder))
    return str(folder / "files")


@pytest.mark.parametrize(
    "saved",
    [
        *(class_folders, tars, table_of_urls, images_beside_dead_links, data_uris, table_of_paths),
        *(resized_download, tar_of_a_resized_download, same_resizing_as_plain_files, clips_with_transcripts),
        *(tar_with_two_kinds_of_member, two_columns_and_a_list, coco, urls_beside_a_column_named_like_a_suffix),
    ],
)
def test_exclude_takes_a_dataset_in_any_form(ranks, site, tmp_path, saved):
    exclude = [saved(tmp_path, IMAGES[1:3], site=site, ranks=ranks)]
    urls = [site.add("a.png", image) for image in IMAGES[:5]]
    ended = ranks.succeed("download", urls=urls, exclude=exclude, resize=5, ranks=2)
    assert ended.column("error_class") == [None, "excluded", "excluded", None, None]


def test_an_exclusion_that_cannot_be_kept_fails_before_any_request(ranks, site, tmp_path):
    def refusal(exclude, **options):
        return ranks.refuse("download", urls=[url], exclude=exclude, **options)

    url, table = site.add("a.png", IMAGES[0]), image_table(tmp_path, IMAGES[:3])["data"]
    (tmp_path / "my images" / "1.png").unlink()
    assert "Cannot read line 3 of" in refusal(table)
    (tmp_path / "texts.csv").write_text("text,label\nhello,1\n")
    assert "has no column of files" in refusal(str(tmp_path / "texts.csv"))
    (tmp_path / "none.csv").write_text("image,label\n")
    assert "would exclude nothing" in refusal(str(tmp_path / "none.csv"))
    (tmp_path / "splits").mkdir()
    for split in ("train", "test"):
        parquet_of(tmp_path / "splits" / f"{split}.parquet", IMAGES[:1])
    assert "several splits" in refusal(str(tmp_path / "splits"))
    assert "outside the places" in refusal(table, confined_to=[tmp_path / "splits"])
    assert not site.hits


@pytest.mark.parametrize(("dedupe", "stored", "workers"), [(None, 27, 1), ("content", 21, 2)])
def test_the_report_shows_the_dataset_and_a_warning_names_a_placeholder(ranks, site, tmp_path, dedupe, stored, workers):
    files = [*(png(number, (40, 70)) for number in range(19)), *[png(99)] * 6, *[png(98, (200, 200))] * 2]
    urls, labels = [site.add("a.png?token=sesame", file) for file in files], [HOSTILE, "cat", "cat"] * 9
    pq.write_table(pa.table({"url": urls, "Label": labels}), manifest := tmp_path / "m.parquet")
    ended = ranks.succeed(
        "download", manifest=str(manifest), content="image", shard_size=10, dedupe=dedupe, ranks=workers
    )
    [warning], report = ended.result["warnings"], Report(ended.report)
    assert warning.startswith(f"6 rows brought the same file as row 000019 ({urls[19].replace('sesame', '***')})")
    assert [row[:2] for row in report.rows["The most repeated contents"][1:]] == [["6", "000019"], ["2", "000025"]]
    assert (len(report.images["Samples"]), len(report.images["Those that are images"])) == (18, 2)
    kept = [row for row in rows_of(ended) if row["status"] == "success"]

    def bars(title):
        return {row[0]: int(row[1]) for row in report.rows[title][1:] if row[1]}

    assert bars("Labels") == Counter(row["Label"] for row in kept)
    tiny, large = (1, 1) if dedupe else (6, 2)
    assert bars("File sizes") == {"Under 1 kB": tiny, "5 kB to under 10 kB": 19, "100 kB to under 200 kB": large}
    sides = {"Under 32": tiny, "32 to under 64": 19, "128 to under 256": large}
    assert bars("Shorter sides in pixels, before any resizing") == sides
    assert (len(kept), "sesame" in report.text) == (stored, False)
