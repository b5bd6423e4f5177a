"""Time and peak memory of an evaluation with a tiny model, from 100,000 samples to 1,000,000."""

import sys
import tempfile
import time

from benchmarks.measuring import peaks_of_ranks
from tests.support.jobs import numbers_table, running, scripted
from tests.support.service import Service

SIZES = (100_000, 1_000_000)
TARGET_MB = 300
TARGET_RATIO = 11


def measure(client, data):
    """Return the seconds for which the job ran, and each rank's peak resident memory in MB."""
    job = running(client.evaluate(**scripted(data, batch_size=32), workers=2))
    started, peaks = time.perf_counter(), peaks_of_ranks(job)
    assert job.result.metrics["accuracy"] == 0.9
    return time.perf_counter() - started, peaks


def main():
    with tempfile.TemporaryDirectory() as folder, Service(folder, "--cpus", 2) as service:
        runs = [measure(service.client, numbers_table(folder, size)) for size in SIZES]
    for size, (seconds, peaks) in zip(SIZES, runs, strict=True):
        print(f"{size:9,} samples {seconds:6.1f} s, peaks of {' and '.join(f'{peak:.0f}' for peak in peaks)} MB")
    (small_s, small), (large_s, large) = runs
    growth = max(after - before for before, after in zip(small, large, strict=True))
    print(f"Ten times as many take {large_s / small_s:.1f} times as long, and no rank grows by over {growth:.0f} MB.")
    return large_s / small_s <= TARGET_RATIO and growth <= TARGET_MB


if __name__ == "__main__":
    sys.exit(not main())
