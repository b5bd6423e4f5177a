"""Writes one shard's tar, and keeps a record of each row for its Parquet file."""

import hashlib
import io
import json
import mimetypes
import tarfile
from pathlib import PurePosixPath
from typing import IO, Any
from urllib.parse import urlsplit

from muster_workers.data import shards
from muster_workers.net.errors import FetchError
from muster_workers.net.fetcher import Body

# Python's own table, not the system's, so that every node names a file alike.
_TYPES = mimetypes.MimeTypes()
_TYPES.add_type("image/webp", ".webp")
_TYPES.add_type("image/jpeg", ".jpg")
_EXTENSIONS = {suffix[1:] for suffix in _TYPES.types_map[True]} | {
    *("bz2", "flac", "gz", "jsonl", "m4a", "mkv", "npy", "npz", "ogg", "parquet", "safetensors", "xz", "zst")
}


class ShardWriter:
    def __init__(self, tar: tarfile.TarFile) -> None:
        self._tar = tar
        self.records: list[dict[str, Any]] = []

    def add(self, key: str, row: dict[str, str], fetched: Body | FetchError) -> None:
        record: dict[str, Any] = row | dict.fromkeys(shards.OWN_COLUMNS) | {"key": key}
        self.records.append(record)
        if isinstance(fetched, Body):
            fetched = _checksum_error(row, fetched) or fetched
        if isinstance(fetched, FetchError):
            record.update(status=shards.FAILED, error_class=fetched.error_class, error_message=fetched.message)
            return
        offset = self._member(f"{key}.{_extension(row['url'], fetched)}", fetched.file, fetched.size)
        record.update(status=shards.SUCCESS, sha256=fetched.sha256)
        record.update(payload_offset=offset, payload_bytes=fetched.size)
        if "caption" in row:
            self._text_member(f"{key}.txt", row["caption"])
        self._text_member(f"{key}.json", json.dumps(record, ensure_ascii=False))

    def _text_member(self, name: str, text: str) -> None:
        data = text.encode()
        self._member(name, io.BytesIO(data), len(data))

    def _member(self, name: str, file: IO[bytes], size: int) -> int:
        """Add a member, and give the place of its first byte. No time or owner is set, so tars repeat exactly."""
        info = tarfile.TarInfo(name)
        info.size = size
        self._tar.addfile(info, file)
        return self._tar.offset - (size + -size % tarfile.BLOCKSIZE)


def _checksum_error(row: dict[str, str], body: Body) -> FetchError | None:
    found = {"sha256": body.sha256}
    if row.get("md5"):
        md5 = hashlib.md5(usedforsecurity=False)
        while chunk := body.file.read(2**20):
            md5.update(chunk)
        body.file.seek(0)
        found["md5"] = md5.hexdigest()
    for algorithm, digest in found.items():
        if (expected := row.get(algorithm, "").strip().lower()) and expected != digest:
            return FetchError("checksum", f"the file's {algorithm} is {digest}, not the manifest's {expected}")
    return None


def _extension(url: str, body: Body) -> str:
    extension = PurePosixPath(urlsplit(url).path).suffix[1:].lower()
    if extension not in _EXTENSIONS:
        extension = (_TYPES.guess_extension(body.content_type) or ".bin")[1:]
    if extension in ("json", "txt"):  # which would collide with the metadata and the caption
        return f"data.{extension}"
    return "jpg" if extension == "jpeg" else extension
