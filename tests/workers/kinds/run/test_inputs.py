"""`rank.input` and `rank.dataset`, in a program that a real fork server starts."""

import json
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

from tests.support.files import write_files
from tests.support.images import IMAGES, image_table, opened

READER = """
import os, sys
from muster_workers import rank
from torch.utils.data import DataLoader, DistributedSampler

def paths(names, change=False):
    found = {name: rank.input(name) for name in names}
    seen = {
        name: [str(path), path.stat().st_mtime_ns, path.read_text() if path.is_file() else
               {str(each.relative_to(path)): each.read_text("latin-1") for each in path.rglob("*") if each.is_file()}]
        for name, path in found.items()
    }
    for path in found.values() if change else ():
        path.chmod(0o644)
        path.write_text("changed")
    return seen

def fetched(names):
    from muster_workers.storage.s3 import S3Storage
    sizes, stream = [], S3Storage.stream
    S3Storage.stream = lambda *arguments: (sizes.append(len(chunk)) or chunk for chunk in stream(*arguments))
    data = rank.dataset(names[0])
    seen = [len(data), list(data[-1]["file"].getpixel((0, 0))), sum(sizes)]
    share = DistributedSampler(data, num_replicas=2, rank=1, shuffle=False, drop_last=True)
    batches = DataLoader(data, 2, sampler=share, num_workers=2, collate_fn=plain)
    return [*seen, [row["file"] for batch in batches for row in batch]]

def plain(rows):
    return [{name: list(cell.getpixel((0, 0))) if hasattr(cell, "getpixel") else cell for name, cell in row.items()}
            for row in rows]

def rows(names, start=None):
    loaders = {
        name: DataLoader(data := rank.dataset(name), 4, sampler=range(len(data))[::-1], collate_fn=plain,
                         num_workers=int(bool(start)), multiprocessing_context=start)
        for name in names
    }
    return {name: [row for batch in loader for row in batch][::-1] for name, loader in loaders.items()}
"""
PIXELS = [list(image.getpixel((0, 0))) for image in opened()]


@pytest.fixture
def call(ranks, minio, tmp_path):
    """A function that calls one of READER's on all the inputs, and returns rank 0's value."""
    write_files(tmp_path, {"reader.py": READER})

    def run(function, inputs, **kwargs):
        params = {"entrypoint": f"reader:{function}", "inputs": inputs, "kwargs": {"names": list(inputs), **kwargs}}
        ended = ranks.succeed("run", code=str(tmp_path / "reader.py"), env=minio.environment, **params)
        return ended.result["returns"][0]

    return run


def test_an_input_is_fetched_once_until_it_changes(ranks, call, bucket, site, tmp_path):
    uri, put = bucket
    for key in ("one.txt", "folder/a", "folder/deep/.b"):
        put(key, key.encode())
    saving = "from muster_workers import rank; rank.save_artifact('model/w', 'w'); rank.save_artifact('x', 'x')"
    write_files(tmp_path, {"save.py": saving, "here.txt": "here"})
    saved = ranks.succeed("run", code=str(tmp_path / "save.py"))
    inputs = {"file": f"{uri}/one.txt", "folder": f"{uri}/folder", "artifact": f"job://{saved.id}/x"}
    inputs |= {"artifacts": f"job://{saved.id}/model", "all": f"job://{saved.id}", "here": str(tmp_path / "here.txt")}
    first = call("paths", inputs | {"web": site.add("web.txt", b"web")})
    assert {name: content for name, (_, _, content) in first.items()} == {
        "file": "one.txt",
        "folder": {"a": "folder/a", "deep/.b": "folder/deep/.b"},
        "artifact": "x",
        "artifacts": {"w": "w"},
        "all": {"model/w": "w", "x": "x"},
        "here": "here",
        "web": "web",
    }
    assert (first["here"][0], first["file"][0].endswith("/one.txt")) == (inputs["here"], True)

    put("folder/a", b"newer")
    again = ranks.succeed("run", code=str(tmp_path / "save.py"))
    second = call("paths", inputs | {"artifact": f"job://{again.id}/x"})
    assert [name for name in inputs if second[name] != first[name]] == ["folder"]
    assert second["folder"][2]["a"] == "newer"

    call("paths", {"file": inputs["file"]}, change=True)
    assert call("paths", {"file": inputs["file"]})["file"][2] == "one.txt"


def test_a_missing_input_fails_the_job_before_its_code_runs(ranks, tmp_path, bucket):
    write_files(
        tmp_path, {"train.py": "open('ran', 'w')", "typo.py": "import muster_workers.rank as r; r.input('dta')"}
    )
    earlier = ranks.run("run", code=str(tmp_path / "typo.py"), inputs={"data": str(tmp_path)})
    assert "`inputs` has no 'dta'; did you mean 'data'?" in earlier.error.message
    for uri in ("/no/such.csv", f"{bucket[0]}/absent", f"job://{earlier.id}/x", f"job://{earlier.id}/checkpoints/x"):
        assert ranks.refuse("run", code=str(tmp_path / "train.py"), inputs={"data": uri}).startswith("inputs.data: ")
    outside = {"code": str(tmp_path / "train.py"), "inputs": {"data": "/etc"}, "confined_to": [tmp_path]}
    assert "outside the places" in ranks.refuse("run", **outside)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("start", [None, "fork"])
def test_a_dataset_has_a_custom_tasks_columns_in_any_format(ranks, call, site, tmp_path, start):
    labels = [number % 7 for number in range(len(IMAGES))]
    manifest = "".join(f"{site.add('a.png', image)},{label}\n" for image, label in zip(IMAGES, labels, strict=True))
    write_files(tmp_path, {"urls.csv": f"url,label\n{manifest}", "lines.txt": "one\n\ntwo\n"})
    cells = [{"bytes": image, "path": None} for image in IMAGES]
    pq.write_table(pa.table({"image": cells, "label": labels}), tmp_path / "rows.parquet", row_group_size=5)
    with webdataset.ShardWriter(str(tmp_path / "shard-%d.tar"), maxcount=8, verbose=0) as shards:
        for number, image in enumerate(IMAGES):
            shards.write({"__key__": str(number), "png": image, "cls": labels[number]})
    inputs = {"table": image_table(tmp_path)["data"], "parquet": str(tmp_path / "rows.parquet")}
    inputs |= {"shards": str(tmp_path / "shard-{0..2}.tar"), "lines": str(tmp_path / "lines.txt")}
    for format in ("webdataset", "parquet", "files"):
        download = ranks.succeed("download", manifest=str(tmp_path / "urls.csv"), format=format, shard_size=8)
        inputs[f"downloaded-{format}"] = f"job://{download.id}"
    found = call("rows", inputs, start=start)
    assert found.pop("lines") == [{"text": "one"}, {"text": "two"}]
    for name, rows in found.items():
        image = "file" if name.startswith("downloaded") else "image"
        assert [(row[image], int(row["label"])) for row in rows] == list(zip(PIXELS, labels, strict=True)), name


def test_a_dataset_fetches_only_the_samples_that_are_read(ranks, call, site, bucket):
    padded = [site.add("a.png", image + bytes(100_000)) for image in IMAGES]
    download = ranks.succeed("download", urls=padded, shard_size=8)
    for name in download.artifacts:
        bucket[1](f"shards/{name}", download.read(name))
    rows, pixel, fetched_bytes, share = call("fetched", {"shards": f"{bucket[0]}/shards"})
    assert (rows, pixel, 100_000 < fetched_bytes < 200_000) == (len(IMAGES), PIXELS[-1], True)
    assert share == PIXELS[1::2]


def test_outside_muster_inputs_come_from_a_variable_and_numbers_go_to_a_file(tmp_path):
    program = """
import json, reader
from muster_workers import rank
if __name__ == "__main__":
    rank.log(1, loss=2)
    print(json.dumps([reader.rows(["table"], "spawn")["table"], rank.input("table").name]))
"""
    write_files(tmp_path, {"reader.py": READER, "main.py": program})
    image_table(tmp_path)
    environment = os.environ | {"MUSTER_INPUTS": json.dumps({"table": "images.csv"})}
    rows, name = json.loads(subprocess.check_output([sys.executable, "main.py"], cwd=tmp_path, env=environment))
    assert ([row["image"] for row in rows], name) == (PIXELS, "images.csv")
    assert pq.read_table(tmp_path / "artifacts/metrics.parquet").to_pylist() == [
        {"step": 1, "name": "loss", "value": 2}
    ]


def test_a_hub_dataset_stays_at_its_commit_for_later_attempts_and_retries(ranks, hub, tmp_path):
    program = """
from muster_workers import rank
def read():
    rows = rank.dataset("whole", subset="b", split="test")
    return [rows[0]["text"], (rank.input("whole") / "b.csv").read_text(), rank.input("file").read_text()]
"""
    card = "---\nconfigs: [{config_name: a}, {config_name: b, data_files: [{split: test, path: b.csv}]}]\n---\n"
    write_files(tmp_path, {"program.py": program})
    params = {"code": str(tmp_path / "program.py"), "entrypoint": "program:read"}
    params["env"] = {"HF_ENDPOINT": hub.root, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
    params["inputs"] = {"whole": "hf://datasets/org/set", "file": "hf://datasets/org/set/b.csv"}
    hub.pages.push("org/set", {"README.md": card, "b.csv": (old := "text,n\nold,1\n")})
    write_files(tmp_path, {"fail.py": "raise SystemExit(1)"})
    first = ranks.run("run", code=str(tmp_path / "fail.py"), inputs=params["inputs"])
    hub.pages.push("org/set", {"README.md": card, "b.csv": "text,n\nnew,1\n"})
    second = ranks.run("run", code=str(tmp_path / "fail.py"), inputs=params["inputs"], retry_of=first)
    assert ranks.succeed("run", **params, job_id=second.id, attempt=2).result["returns"] == [["old", old, old]]
    for uri, reason in {"org/set/c.csv": "no file or folder 'c.csv'", "org/private": "private or gated"}.items():
        refused = params | {"inputs": {"data": f"hf://datasets/{uri}"}, "confined_to": [tmp_path]}
        assert reason in ranks.refuse("run", **refused)
