"""How much a rank's memory grows from 100,000 rows to a million, with `dedupe` and `exclude`."""

import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measuring import meets, peaks_of_ranks
from benchmarks.nginx import nginx
from tests.support.jobs import running
from tests.support.service import Service

TARGET_MB = 100


def url_of(site, row):
    """Of every 20 rows, one repeats an earlier URL and one an earlier content. The server sends back the query."""
    if row % 20 == 1:
        return url_of(site, row // 40 * 20)
    return f"{site}/echo/{row}?{row // 40 * 20}" if row % 20 == 2 else f"{site}/echo?{row}"


def peaks(folder, site, rows):
    """Download on a new service, and return each rank's peak in MB. A tenth of the rows are in the excluded set."""
    folder.mkdir()
    pq.write_table(pa.table({"url": [url_of(site, row) for row in range(rows)]}), folder / "m.parquet", 100_000)
    pq.write_table(pa.table({"image": [b"%d" % row for row in range(5, rows, 10)]}), folder / "test.parquet", 10_000)
    with Service(folder / "home", "--cpus", 2) as service:
        started, options = time.perf_counter(), {"dedupe": "content", "exclude": folder / "test.parquet"}
        found = peaks_of_ranks(job := running(service.client.download(folder / "m.parquet", workers=2, **options)))
        expected = {"excluded": rows // 10, "duplicate_url": rows // 20, "duplicate_content": rows // 20}
        assert (job.result.filtered_by, job.result.succeeded) == (expected, rows * 8 // 10)
    print(
        f"{rows:,} rows in {time.perf_counter() - started:.0f} s; peaks of {found[0]:.0f} and {found[1]:.0f} MB",
        flush=True,
    )
    return found


def main():
    with tempfile.TemporaryDirectory() as name, nginx(folder := Path(name)) as site:
        small, large = (peaks(folder / str(rows), site, rows) for rows in (100_000, 1_000_000))
    growth = max(after - before for before, after in zip(small, large, strict=True))
    return meets("a rank's growth in MB", growth, most=TARGET_MB)


if __name__ == "__main__":
    sys.exit(not main())
