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
    stored = table["sha256"].to_pylist()
    originals = table[shards.ORIGINAL_SHA256].to_pylist() if shards.ORIGINAL_SHA256 in table.column_names else stored
    positions = [position for position, sha256 in enumerate(stored) if sha256]
    return FetchedFiles(
        first_row + np.array(positions, np.int64),
        hashes.from_sha256(originals[position] or stored[position] for position in positions),
        hashes.from_sha256(stored[position] for position in positions),
    )
