"""Four files of 256 MB from nginx, beside aria2c."""

import hashlib
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.nginx import nginx
from tests.support.service import Service

FILES = 4
FILE_BYTES = 256 * 10**6
RUNS = 3
CONNECTIONS = (1, 4)


def aria2c(listing, out, connections, *, durable):
    options = [f"-j{FILES}", f"-x{connections}", f"-s{connections}", "--file-allocation=none", "--no-conf", "--quiet"]
    subprocess.run(["aria2c", *options, "-i", listing, "-d", out], check=True)
    if durable:
        subprocess.run(["sync", *out.iterdir()], check=True)
    return partial(shutil.rmtree, out)


def muster_job(client, manifest, format):
    job = client.download(manifest, format=format, workers=2).wait()
    assert job.result.bytes == FILES * FILE_BYTES
    return job.delete


def seconds_of(tool):
    os.sync()
    started = time.perf_counter()
    clean_up = tool()
    seconds = time.perf_counter() - started
    clean_up()
    return seconds


def main():
    with (
        tempfile.TemporaryDirectory() as name,
        nginx(folder := Path(name)) as site,
        Service(folder / "service", "--cpus", 2) as service,
    ):
        hashes = {}
        for number in range(FILES):
            (folder / f"{number}.bin").write_bytes(content := random.Random(number).randbytes(10**6) * 256)
            hashes[f"{site}/{number}.bin"] = hashlib.sha256(content).hexdigest()
        (folder / "m.csv").write_text("url,sha256\n" + "".join(f"{url},{each}\n" for url, each in hashes.items()))
        (folder / "plain").write_text("\n".join(hashes))
        (folder / "checked").write_text("".join(f"{url}\n checksum=sha-256={each}\n" for url, each in hashes.items()))
        peers = {
            "aria2c": partial(aria2c, folder / "plain", folder / "out", durable=False),
            "aria2c, with SHA-256": partial(aria2c, folder / "checked", folder / "out", durable=False),
            "aria2c, with SHA-256 and sync": partial(aria2c, folder / "checked", folder / "out", durable=True),
        }
        tools = {(name, count): partial(peer, count) for name, peer in peers.items() for count in CONNECTIONS}
        for format in ("files", "webdataset"):
            tools[f"Muster, {format}", 4] = partial(muster_job, service.client, folder / "m.csv", format)
        seconds_of(tools["Muster, files", 4])  # to warm the gang
        runs = [{key: seconds_of(tool) for key, tool in tools.items()} for _ in range(RUNS)]
    best = {}
    for key in tools:
        best[key[0]] = min(best.get(key[0], float("inf")), statistics.median(run[key] for run in runs))
    for name, seconds in best.items():
        print(f"{name:32}{seconds:6.2f} s, {seconds / best['Muster, files']:.2f} times as long as Muster's plain files")
    return best["Muster, files"] <= best["aria2c"]


if __name__ == "__main__":
    sys.exit(not main())
