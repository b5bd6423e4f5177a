"""The layout of a downloaded dataset, which `download` writes and `evaluate` reads. It is img2dataset's."""

import re

import pyarrow as pa

SUCCESS = "success"
FAILED = "failed_to_download"

OWN_COLUMNS = {
    "key": pa.string(),
    "status": pa.string(),
    "error_message": pa.string(),
    "error_class": pa.string(),
    "sha256": pa.string(),
    # Where the file lies in the tar, so that a reader can take a part of a shard.
    "payload_offset": pa.int64(),
    "payload_bytes": pa.int64(),
}


def shard_name(number: int) -> str:
    return f"{number:05d}"


def sample_key(shard: int, place: int, shard_size: int) -> str:
    digits = len(str(shard_size - 1)) if shard_size > 1 else 0
    return f"{shard * 10**digits + place:0{5 + digits}d}"


def shards_among(names: list[str]) -> list[str]:
    """The shards' names, in order, given those of a job's artifacts."""
    return sorted((name.removesuffix(".tar") for name in names if re.fullmatch(r"\d+\.tar", name)), key=int)
