"""The layout of a downloaded dataset, which `download` writes and `evaluate` reads. It is img2dataset's."""

from typing import Literal

import pyarrow as pa
from pydantic import BaseModel

from muster.wire.base import added_field
from muster.wire.kinds.download import DownloadParams, Format

INDEX = "dataset.json"
FILES = "files"
PAYLOAD = "payload"
"""The column that holds each file, in the `parquet` format."""

SUCCESS = "success"
FAILED_TO_DOWNLOAD = "failed_to_download"
FAILED_TO_RESIZE = "failed_to_resize"
FILTERED = "filtered"

OWN_COLUMNS = {
    "key": pa.string(),
    "status": pa.string(),
    "error_message": pa.string(),
    "error_class": pa.string(),
    "sha256": pa.string(),
    # These locate the file, so that a reader can take a part of a shard.
    "payload_name": pa.string(),
    "payload_offset": pa.int64(),
    "payload_bytes": pa.int64(),
}
IMAGE_COLUMNS = dict.fromkeys(("width", "height", "original_width", "original_height"), pa.int64())
ORIGINAL_SHA256 = "original_sha256"
DUPLICATE_OF = "duplicate_of"

SHARDS_IN_AN_INDEX = 10_000


def own_columns(params: DownloadParams) -> dict[str, pa.DataType]:
    """Return the columns that such a download adds to the manifest's."""
    texts = [ORIGINAL_SHA256] * bool(params.resize) + [DUPLICATE_OF] * bool(params.dedupe)
    return OWN_COLUMNS | (IMAGE_COLUMNS if params.wants_images else {}) | dict.fromkeys(texts, pa.string())


class FileEntry(BaseModel):
    name: str
    size: int
    sha256: str


class ShardEntry(BaseModel):
    name: str
    rows: int
    succeeded: int
    filtered: int = added_field(0)
    bytes: int
    files: list[FileEntry]
    """The shard's tar and its Parquet file, which has each row's own hash."""


class IndexPart(BaseModel):
    """The content of `dataset-00000.json`."""

    muster_format_version: Literal[2]
    shards: list[ShardEntry]


class DatasetIndex(BaseModel):
    """The content of `dataset.json`. It holds no time and no job id, so the same inputs give the same bytes."""

    muster_format_version: Literal[1, 2]
    """It is 2 only if there are `parts`, which an earlier release would take for a dataset with no shard."""
    format: Format
    fingerprint: str
    """A hash of the manifest's rows, and of the params that shape what is stored."""
    revision: str | None
    columns: list[str]
    """The manifest's columns."""
    rows: int
    succeeded: int
    filtered: int = added_field(0)
    bytes: int
    shards: list[ShardEntry]
    parts: list[FileEntry] = added_field([])
    """The files that list the shards instead, if they are more than `SHARDS_IN_AN_INDEX`."""


def index_part_name(number: int) -> str:
    return f"dataset-{number:05d}.json"


def shard_name(number: int) -> str:
    return f"{number:05d}"


def sample_key(shard: int, position: int, shard_size: int) -> str:
    """Return the key that img2dataset gives to the row at this position of the shard."""
    digits = len(str(shard_size - 1)) if shard_size > 1 else 0
    return f"{shard * 10**digits + position:0{5 + digits}d}"


def key_of_row(row: int, shard_size: int) -> str:
    return sample_key(*divmod(row, shard_size), shard_size)
