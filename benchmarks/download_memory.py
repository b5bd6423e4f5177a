"""How much a rank's memory grows for a 5 GB file, and for a manifest of 10 million rows."""

import hashlib
import random
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import megabytes
from benchmarks.nginx import nginx
from tests.support.jobs import running
from tests.support.servers import minio_server
from tests.support.service import Service
from tests.support.waiting import until

FILE_MB = 5000
ROWS = 10_000_000
FETCHED_ROWS = 200_000
TARGET_MB = 300


def warm_rank(client, site):
    """Warm a rank with a download, reset the kernel's record of its peak memory, and return its pid."""
    job = running(client.download(urls=[f"{site}/slow/small.bin"] * 40, connections=1, workers=1))
    pid = job.ranks[0].pid
    job.wait()
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return pid


def large_file(title, client, site, sha256):
    pid, started = warm_rank(client, site), time.perf_counter()
    before = megabytes(pid, "VmRSS")
    job = client.download(urls=[f"{site}/large.bin"], format="files", workers=1).wait()
    seconds, growth = time.perf_counter() - started, megabytes(pid, "VmHWM") - before
    assert sha256 in [artifact.sha256 for artifact in job.artifacts()]
    job.delete()
    print(f"{title:28}{growth:5.0f} MB, in {seconds:.0f} s", flush=True)
    return growth


def long_manifest(client, site, manifest):
    """Return the rank's growth in MB while it plans the whole manifest and fetches enough to reach a steady state."""
    pid, started = warm_rank(client, site), time.perf_counter()
    before, job = megabytes(pid, "VmRSS"), client.download(manifest, workers=1)
    until(lambda: job.refresh().progress.total, timeout=900, pause=0.5)
    planned_s = time.perf_counter() - started
    until(lambda: job.refresh().progress.done > FETCHED_ROWS, timeout=900, pause=0.5)
    assert (job.progress.total, job.ranks[0].pid) == (ROWS, pid)
    growth = megabytes(pid, "VmHWM") - before
    job.cancel()
    print(f"{f'{ROWS:,} rows of CSV':28}{growth:5.0f} MB, planned in {planned_s:.0f} s", flush=True)
    return growth


def main():
    with tempfile.TemporaryDirectory() as name, nginx(folder := Path(name)) as site, minio_server() as minio:
        block, digest = random.Random(0).randbytes(10**6), hashlib.sha256()
        (folder / "small.bin").write_bytes(block[:10_000])
        with (folder / "large.bin").open("wb") as file:
            for _ in range(FILE_MB):
                file.write(block)
                digest.update(block)
        with (folder / "m.csv").open("w") as file:
            file.write("url,caption\n")
            file.writelines(f"{site}/small.bin?{row},A picture of the number {row}\n" for row in range(ROWS))
        with Service(folder / "embedded", "--cpus", 1) as service:
            growths = [
                long_manifest(service.client, site, folder / "m.csv"),  # it cancels, so the next job gets a new rank
                large_file("5 GB to a folder", service.client, site, digest.hexdigest()),
            ]
        with Service(
            folder / "s3", "--cpus", 1, "--store", f"s3://{minio.new_bucket()}", **minio.environment
        ) as service:
            growths.append(large_file("5 GB to MinIO", service.client, site, digest.hexdigest()))
    return max(growths) < TARGET_MB


if __name__ == "__main__":
    sys.exit(not main())
