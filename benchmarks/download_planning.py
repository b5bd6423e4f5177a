"""Planning ten million rows in 20 Parquet files: on two ranks beside one, and with a rank killed halfway."""

import os
import re
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measuring import meets
from benchmarks.nginx import nginx
from muster_workers.storage import layout
from tests.support.service import Service
from tests.support.waiting import until

FILES, ROWS_EACH = 20, 500_000


def write_manifests(folder, site):
    folder.mkdir()
    for number in range(FILES):
        rows = range(number * ROWS_EACH, (number + 1) * ROWS_EACH)
        columns = {"url": [f"{site}/echo?{row}" for row in rows], "caption": [f"The number {row}" for row in rows]}
        pq.write_table(pa.table(columns), folder / f"{number:02}.parquet")


def runs_of_shards(job, ending):
    return re.findall(rf"Planning: run of shards (\d+) of \d+ {ending}", job.logs())


def plan(service, manifest, workers, kill=False):
    """Return the seconds from submit until the plan is stored, and the job."""
    client = service.client
    client.download(urls=["no url"] * workers, shard_size=1, max_failure_rate=1, workers=workers).wait()
    os.sync()
    until(lambda: psutil.cpu_percent(0.5) < 20)  # Ray replaces its idle workers after a new gang has started.
    started, job = time.perf_counter(), client.download(manifest, workers=workers)
    if kill:
        until(lambda: len(runs_of_shards(job, "done")) >= FILES // 2, timeout=900, pause=0.1)
        os.kill(job.refresh().ranks[0].pid, signal.SIGKILL)
    until((service.home.path / "store" / layout.plan_key(job.id)).exists, timeout=900, pause=0.02)
    seconds = time.perf_counter() - started
    assert until(lambda: job.refresh().progress.total) == FILES * ROWS_EACH
    job.cancel()
    print(f"{workers} rank(s){', rank 0 killed' * kill}: {seconds:.1f} s", flush=True)
    return seconds, job


def main():
    with tempfile.TemporaryDirectory() as name, nginx(folder := Path(name)) as site:
        write_manifests(manifest := folder / "manifests", site)
        with Service(folder / "home", "--cpus", 2) as service:
            rounds = [[plan(service, manifest, workers)[0] for workers in (1, 2)] for _ in range(3)]
            one, two = map(statistics.median, zip(*rounds, strict=True))
            _, killed = plan(service, manifest, 2, kill=True)
            assert killed.refresh().attempt == 2
            done, reused = Counter(runs_of_shards(killed, "done")), runs_of_shards(killed, "reused")
    print(f"After the kill, {len(reused)} of {FILES} runs of shards were reused")
    return all(
        [
            meets("planning on two ranks, as times one", one / two, least=1.7),
            meets("finished runs that were planned again", done.total() - len(done), most=0),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
