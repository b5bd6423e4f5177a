"""Finds the rows whose URL an earlier row has, so that it is fetched once."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from muster_workers.distributed.group_by import HASH, GroupBy
from muster_workers.interfaces.context import RankContext
from muster_workers.interfaces.planning_steps import PlanningSteps
from muster_workers.kinds.download import hashes
from muster_workers.kinds.download.outcomes import FAULT
from muster_workers.storage import layout

_ROW = np.dtype("<i8")
_NO_URL = bytes(HASH.itemsize)


class UrlDuplicates(BaseModel):
    rows: int = 0
    blocks: list[tuple[int, str]] = []
    """For each run of shards, its first row and an array that gives each row the first with the same URL."""

    def among(self, rows: range, context: RankContext) -> dict[int, int]:
        """Return the duplicates among one shard's rows, each with the first row that has its URL."""
        if not self.rows:
            return {}
        first_row, sha256 = self.blocks[bisect_right(self.blocks, rows.start, key=lambda block: block[0]) - 1]
        start, stop = ((row - first_row) * _ROW.itemsize for row in (rows.start, rows.stop))
        data = b"".join(context.storage.stream(layout.plan_data_key(context.assignment.job_id, sha256), start, stop))
        return {row: first for row, first in zip(rows, np.frombuffer(data, _ROW).tolist(), strict=True) if first != row}


def url_hashes(table: pa.Table) -> bytes:
    """Return a hash for each row. Rows that have no URL are not duplicates of each other, but failures."""
    urls = table["url"].cast(pa.binary())
    has_url = pc.and_(pc.match_substring_regex(urls, "(?i)^(https?|s3)://[^/]"), table[FAULT].is_null())
    rows = zip(urls.to_pylist(), has_url.to_pylist(), strict=True)
    return b"".join([hashes.hash_of(url) if is_url else _NO_URL for url, is_url in rows])


def find_url_duplicates(blocks: Sequence[tuple[int, str]], context: RankContext, steps: PlanningSteps) -> UrlDuplicates:
    """Return them on rank 0, which gives each block's first row and the key of its hashes. Every rank calls this."""
    group, added, found = context.group, {}, {}
    blocks = group.broadcast(blocks)
    with GroupBy(group, context.meter) as by_url:
        for first_row, key in (blocks[index] for index in group.pull(len(blocks))):
            block = hashes.from_bytes(context.storage.get(key))
            with_url = np.flatnonzero(block != hashes.from_bytes(_NO_URL))
            added[first_row] = len(block), by_url.add(block[with_url], first_row + with_url)
        by_url.exchange()
        for first_row, (size, places) in added.items():
            rows, least = by_url.answers(places)
            firsts = np.arange(first_row, first_row + size, dtype=_ROW)
            firsts[rows - first_row] = least
            found[first_row] = steps.keep(firsts.tobytes()), int(np.count_nonzero(least != rows))
            context.meter.beat()
    found = group.merge(found)
    return UrlDuplicates(
        rows=sum(count for _, count in found.values()), blocks=[(row, sha256) for row, (sha256, _) in found.items()]
    )
