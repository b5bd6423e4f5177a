"""Planning on several ranks and after a fault, and datasets whose index and artifacts come in parts."""

import json
import re
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster_workers.base.failures import StorageFailed
from muster_workers.data import shards
from muster_workers.kinds.download.planning import packs, scanning
from muster_workers.kinds.download.planning.cuts import cuts_of
from muster_workers.kinds.download.planning.plan import DownloadPlan
from muster_workers.kinds.download.planning.planner import Planner
from muster_workers.kinds.download.planning.scanning import Piece, Scanner
from muster_workers.storage import artifact_lists, layout, open_storage
from tests.support.images import IMAGES, predicted


@given(st.lists(st.integers(0, 30), min_size=1).filter(any), st.integers(1, 12), st.integers(1, 20), st.integers(1, 7))
def test_cuts_hold_every_row_once_and_begin_with_a_shard(monkeypatch, sizes, shard_size, piece_rows, batch):
    def read(piece):
        first = sum(sizes[: int(piece.place)])
        rows = pa.table({"row": pa.array(range(first, first + piece.rows), pa.int64())})
        return (rows[start : start + batch] for start in range(0, piece.rows, batch))

    monkeypatch.setattr(scanning, "PIECE_ROWS", piece_rows)
    pieces = [Piece(rows=size, name="", place=str(number)) for number, size in enumerate(sizes)]
    cuts = cuts_of(pieces, pa.schema([]), shard_size, is_listing=True, as_one=False)
    found = [pa.concat_tables(cut.tables(read))["row"].to_pylist() for cut in cuts]
    assert [row for rows in found for row in rows] == list(range(sum(sizes)))
    assert [(rows[0], 0) for rows in found] == [(cut.first_row, cut.first_row % shard_size) for cut in cuts]
    assert max(map(len, found)) < piece_rows + max(sizes) + shard_size


@pytest.fixture
def mixed_folder(site, tmp_path):
    """Return a folder of manifests in several formats, and the URL and the number of each of its rows."""
    rows = [{"url": site.add("a", b"%d" % number), "number": number} for number in range(40)]
    (folder := tmp_path / "manifests").mkdir()
    pq.write_table(pa.Table.from_pylist(rows[:17]), folder / "0.parquet", row_group_size=4)
    (folder / "1.csv").write_text("")
    (folder / "2.jsonl").write_text("\n".join(map(json.dumps, rows[17:22])))
    (folder / "3 in Latin-1: caf\udce9.txt").write_text("\n".join(row["url"] for row in rows[22:24]))
    pq.write_table(pa.Table.from_pylist(rows[24:]), folder / "4.parquet", row_group_size=9)
    return folder, [(row["url"], None if row["number"] in (22, 23) else row["number"]) for row in rows]


def test_the_plan_depends_neither_on_the_ranks_nor_on_the_pieces(ranks, mixed_folder, monkeypatch):
    folder, rows = mixed_folder
    whole = ranks.succeed("download", manifest=str(folder), shard_size=3)
    monkeypatch.setattr(scanning, "PIECE_ROWS", 4)
    monkeypatch.setattr(packs, "_PACK_BYTES", 1)
    shared = ranks.succeed("download", manifest=str(folder), shard_size=3, ranks=3)
    assert list(zip(shared.column("url"), shared.column("number"), strict=True)) == rows
    storage = open_storage(ranks.store)
    plain, packed = (
        DownloadPlan.model_validate_json(storage.get(layout.plan_key(each.id))) for each in (whole, shared)
    )
    assert (plain.sha256(), plain.packs, len(packed.packs) > 5) == (packed.sha256(), [], True)
    assert whole.hashes() == shared.hashes()
    assert not list(storage.walk(layout.planning_folder(shared.id)))


def broken_at(call, function):
    calls = iter(range(1, 999))

    def counted(*arguments):
        if next(calls) == call:
            raise StorageFailed("the disk broke")
        return function(*arguments)

    return counted


@pytest.mark.parametrize(
    ("owner", "step", "what"), [(Scanner, "scan", "manifest file"), (Planner, "_cut", "run of shards")]
)
def test_a_fault_during_planning_loses_only_the_open_step(ranks, mixed_folder, monkeypatch, capsys, owner, step, what):
    monkeypatch.setattr(scanning, "PIECE_ROWS", 4)
    params = {"manifest": str(mixed_folder[0]), "shard_size": 3, "dedupe": "url"}
    with monkeypatch.context() as broken:
        broken.setattr(owner, step, broken_at(4, getattr(owner, step)))
        ranks.refuse("download", "storage", **params, job_id=(job_id := uuid.uuid4().hex))
    capsys.readouterr()
    resumed = ranks.succeed("download", **params, job_id=job_id, attempt=2)
    assert (
        re.findall(rf"Planning: {what} \d+ of \d+ (\w+)", capsys.readouterr().out)[:5] == ["reused"] * 3 + ["done"] * 2
    )
    assert resumed.hashes() == ranks.succeed("download", **params).hashes()


def test_a_parquet_file_that_changes_between_two_steps_is_not_mixed_with_its_old_self(
    ranks, site, tmp_path, monkeypatch
):
    pq.write_table(pa.table({"url": [site.add("a", b"a")] * 2}), manifest := tmp_path / "m.parquet")
    with monkeypatch.context() as broken:
        broken.setattr(Planner, "_cut", broken_at(1, None))
        ranks.refuse("download", "storage", manifest=str(manifest), job_id=(job_id := uuid.uuid4().hex))
    pq.write_table(pa.table({"url": [site.add("b", b"b")] * 3}), manifest)
    assert "changed while the job was planned" in ranks.refuse(
        "download", manifest=str(manifest), job_id=job_id, attempt=2
    )


def test_an_arrow_file_of_string_views_is_not_spilled_many_times_over(ranks, tmp_path, monkeypatch):
    urls = pa.array([f"not a URL, number {number}" for number in range(20_000)], pa.string_view())
    with pa.ipc.new_file(manifest := str(tmp_path / "m.arrow"), pa.schema({"url": urls.type})) as file:
        file.write_table(pa.table({"url": urls}))
    monkeypatch.setattr(Planner, "_cut", broken_at(1, None))
    ranks.refuse("download", "storage", manifest=manifest, job_id=(job_id := uuid.uuid4().hex))
    spilled = sum(each.size for each in open_storage(ranks.store).walk(layout.planning_folder(job_id)))
    assert 0 < spilled < urls.nbytes / 4


def test_a_dataset_of_many_shards_has_its_index_in_parts(ranks, site, tmp_path, cnn, monkeypatch):
    monkeypatch.setattr(shards, "SHARDS_IN_AN_INDEX", 4)
    monkeypatch.setattr(artifact_lists, "ARTIFACTS_IN_A_LIST", 5)
    rows = "".join(f"{site.add('a.png', image)},{number % 7}\n" for number, image in enumerate(IMAGES))
    params = {"manifest": site.add("m.csv", f"url,label\n{rows}".encode()), "shard_size": 2}
    ended = ranks.succeed("download", **params, output=str(out := tmp_path / "out"))
    assert {path.name: path.read_bytes() for path in out.iterdir()} == {
        name: ended.read(name) for name in ended.artifacts
    }
    index = json.loads(ended.read("dataset.json"))
    assert (index["muster_format_version"], index["shards"], len(ended.artifacts)) == (2, [], 11 * 3 + 3 + 1)
    listed = [json.loads(ended.read(part["name"]))["shards"] for part in index["parts"]]
    assert [[int(shard["name"]) for shard in part] for part in listed] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]
    for data in (f"job://{ended.id}", str(out)):
        assert predicted(ranks.succeed("evaluate", **cnn[0], data=data)) == cnn[1]
    del site.pages[rows.splitlines()[-1].partition(",")[0].removeprefix(site.root)]
    assert "sample 000100, which this job did not get" in ranks.refuse("download", **params, output=str(out))
    (out / "dataset-00001.json").write_bytes(ended.read("dataset-00002.json"))
    assert "is not the file that dataset.json lists" in ranks.refuse("evaluate", **cnn[0], data=str(out))
