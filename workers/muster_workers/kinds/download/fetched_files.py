"""The hashes of the files that a shard's rows brought, whether or not the shard still holds them."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from muster.wire.kinds.download import DownloadParams
from muster_workers.data import shards
from muster_workers.distributed.group_by import Hashes, Values
from muster_workers.kinds.download import hashes


class FetchedFiles(NamedTuple):
    rows: Values
    """Their numbers in the manifest."""
    originals: Hashes
    stored: Hashes
    """The same, unless the files were resized."""


def hash_columns(params: DownloadParams) -> list[str]:
    return ["sha256", shards.ORIGINAL_SHA256] if params.resize else ["sha256"]


def fetched_files(table: pa.Table, first_row: int) -> FetchedFiles:
    """Read a table of `hash_columns`. A file that the first release resized stands for its own original."""
    sha256s = table["sha256"].to_pylist()
    positions = [position for position, sha256 in enumerate(sha256s) if sha256]
    originals = stored = hashes.from_sha256(sha256s[position] for position in positions)
    if shards.ORIGINAL_SHA256 in table.column_names:
        before = table[shards.ORIGINAL_SHA256].to_pylist()
        originals = hashes.from_sha256(before[position] or sha256s[position] for position in positions)
    return FetchedFiles(first_row + np.array(positions, np.int64), originals, stored)
