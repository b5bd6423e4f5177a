"""20,000 JPEGs from nginx into tars: Muster beside img2dataset at its best settings. Name cases to run only those."""

import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks.measuring import meets
from benchmarks.nginx import nginx
from muster_workers.storage import open_storage
from tests.support.servers import minio_server
from tests.support.service import Service

FILES = 20_000
PICTURES = 100
SIDES = {"small": (420, 320), "large": (1600, 1200)}
SHARD_SIZES = (1000, 2500, 5000, 10_000)
FEW_THREADS = ((2, 2), (2, 4), (2, 16), (3, 4), (4, 4))
MANY_THREADS = ((2, 64), (2, 128), (2, 256), (4, 64))


class Case(NamedTuple):
    target: float
    folder: str = "small"
    shard_sizes: tuple[int, ...] = SHARD_SIZES
    pools: tuple[tuple[int, int], ...] = FEW_THREADS
    """The processes and threads that img2dataset may have."""
    resize: int | None = None
    in_minio: bool = False
    on_new_gang: bool = False
    searched_share: float = 1
    """Of the rows, on which the settings are tried. Shards shrink by the same factor."""
    runs: int = 3


class Settings(NamedTuple):
    processes: int
    threads: int
    shard_size: int


CASES = {
    "loopback-1000": Case(3, shard_sizes=(1000,)),
    "loopback-5000": Case(3, shard_sizes=(5000,)),
    "latency": Case(3, "slow/small", pools=MANY_THREADS),
    "new-gang": Case(3, on_new_gang=True),
    "minio": Case(3, in_minio=True),
    "resize-small": Case(1.5, resize=256, searched_share=0.5),
    "resize-large": Case(2, "large", (5000,), resize=256, searched_share=0.1, runs=1),
}


def write_jpegs(folder, size):
    """Write the files, and return their mean size. Each small one is distinct, and the large ones are links."""
    folder.mkdir()
    for number in range(PICTURES):
        coarse = np.random.default_rng(number).integers(0, 256, (size[1] // 7, size[0] // 7, 3), np.uint8)
        Image.fromarray(coarse).resize(size, Image.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
        (first := folder / f"{number}.jpg").write_bytes(file.getvalue())
        for copy in range(number + PICTURES, FILES, PICTURES):
            if size == SIDES["small"]:
                (folder / f"{copy}.jpg").write_bytes(file.getvalue() + b"%d" % copy)
            else:
                (folder / f"{copy}.jpg").hardlink_to(first)
    return statistics.mean(file.stat().st_size for file in folder.iterdir())


def img2dataset(case, manifest, destination, settings):
    """Return its files a second. Every option is off but SHA-256, which Muster computes too."""
    options = {
        "url_list": manifest,
        "output_folder": f"{destination}/{(name := uuid.uuid4().hex)}",
        "output_format": "webdataset",
        "number_sample_per_shard": settings.shard_size,
        "processes_count": settings.processes,
        "thread_count": settings.threads,
        "extract_exif": False,
    }
    options |= (
        {"image_size": case.resize, "resize_mode": "keep_ratio"} if case.resize else {"disable_all_reencoding": True}
    )
    command = ["img2dataset", *(f"--{option}={value}" for option, value in options.items())]
    os.sync()
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    seconds, storage, rows = time.perf_counter() - started, open_storage(destination), len(manifest.read_text().split())
    stats = [each.key for each in storage.walk(name) if each.key.endswith("_stats.json")]
    assert sum(json.loads(storage.get(key))["successes"] for key in stats) == rows
    storage.delete_folder(name)
    return rows / seconds


def muster(case, manifest, client, shard_size):
    """Return its files a second, from submit to result."""
    if case.on_new_gang:  # A job that takes all CPUs in another shape ends the warm gang.
        client.netcheck(workers=1, cpus_per_worker=2).wait()
    earlier_gangs = {each.info.gang for each in client.jobs()}
    os.sync()
    started = time.perf_counter()
    job = client.download(manifest, workers=2, shard_size=shard_size, resize=case.resize).wait()
    seconds = time.perf_counter() - started
    assert job.result.succeeded == FILES
    assert (job.info.gang not in earlier_gangs) == case.on_new_gang
    job.delete()
    return FILES / seconds


def best_settings(case, manifest, destination):
    """Search the pools at the middle shard size, and then the shard sizes with the best pool."""
    part, rates = manifest.with_name("part.txt"), {}
    part.write_text("".join(manifest.read_text().splitlines(keepends=True)[: int(FILES * case.searched_share)]))

    def rate(settings):
        if settings not in rates:
            shrunk = settings._replace(shard_size=int(settings.shard_size * case.searched_share))
            rates[settings] = img2dataset(case, part, destination, shrunk)
            print(f"  {settings}: {rates[settings]:,.0f} files/s", flush=True)
        return rates[settings]

    best = max((Settings(*pool, case.shard_sizes[len(case.shard_sizes) // 2]) for pool in case.pools), key=rate)
    return max((best._replace(shard_size=size) for size in case.shard_sizes), key=rate)


def compare(name, case, folder, url):
    print(name, flush=True)
    manifest = folder / "urls.txt"
    manifest.write_text("".join(f"{url}/{case.folder}/{number}.jpg\n" for number in range(FILES)))
    with ExitStack() as stack:
        destination, store = str(folder), []
        if case.in_minio:
            os.environ |= (minio := stack.enter_context(minio_server())).environment
            destination = f"s3://{minio.new_bucket()}"
            store = ["--store", f"{destination}/muster"]
        best = best_settings(case, manifest, destination)
        client = stack.enter_context(Service(folder / name, "--cpus", 2, *store, MUSTER_WARM_IDLE_S="3600")).client
        client.download(urls=manifest.read_text().split()[:100], workers=2, shard_size=10).wait()
        tools = (
            partial(muster, case, manifest, client, best.shard_size),
            partial(img2dataset, case, manifest, destination, best),
        )
        # They take turns, so that a busy minute on the machine hits both.
        pairs = [[tool() for tool in tools] for _ in range(case.runs)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    ratios = ", ".join(f"{first / second:.2f}" for first, second in pairs)
    print(f"  Muster {ours:,.0f} files/s; img2dataset {theirs:,.0f}, with {best}; by run {ratios}")
    return meets(f"{name}, as times img2dataset", ours / theirs, least=case.target)


def main(names):
    with tempfile.TemporaryDirectory() as temporary, nginx(folder := Path(temporary)) as url:
        for name, size in SIDES.items():
            print(f"{FILES:,} {name} files of {write_jpegs(folder / name, size) / 1000:.0f} kB on average")
        return all([compare(name, CASES[name], folder, url) for name in names])  # noqa: C419 (every case must run)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or CASES))
