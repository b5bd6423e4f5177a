"""The three ways to store a shard's files, and how each is read back for a retry."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from muster.wire.kinds.download import Format
from muster_workers.base.failures import StorageFailed
from muster_workers.base.iterators import mapped
from muster_workers.base.messages import Artifacts
from muster_workers.data import parquet, shards
from muster_workers.data.json_types import json_of
from muster_workers.data.schemes.remote import open_stored
from muster_workers.interfaces.context import RankContext
from muster_workers.kinds.download.outcomes import Payload, Row
from muster_workers.kinds.download.records import image_columns_of
from muster_workers.kinds.download.tars import TarWriter
from muster_workers.storage import Stored, Upload

_STORING_THREADS = 8
_ROW_GROUP_BYTES = 16 * 2**20

Sample = tuple[Row, Payload | None]


class ShardFiles(ABC):
    """One shard's files, in one of the formats."""

    def __init__(self, context: RankContext, name: str, artifacts: Artifacts, key_of: Callable[[str], str]) -> None:
        self.artifacts = artifacts
        self._context = context
        self._storage = context.storage
        self._name = name
        self._key_of = key_of

    @abstractmethod
    def write_payloads(self, samples: Iterable[Sample]) -> None:
        """Store the samples' files, and note in each record where its file is."""

    def move_to(self, key_of: Callable[[str], str]) -> None:
        """Give the tar, if there is one, and all files that follow, other keys."""
        self._key_of = key_of
        if tar := self.artifacts.get(name := f"{self._name}.tar"):
            self._storage.copy(tar.key, key_of(name))
            self._storage.delete(tar.key)
            self.artifacts[name] = tar.model_copy(update={"key": key_of(name)})

    def write_table(self, table: pa.Table, samples: Sequence[Sample]) -> None:
        with self.writing(f"{self._name}.parquet") as upload:
            upload.write(parquet.to_parquet(table))

    def read_table(self, columns: list[str]) -> pa.Table:
        return parquet.from_parquet(b"".join(self._storage.verified_stream(self._table)), columns)

    def payload_of(self, position: int, record: Row) -> Payload:
        """Return a row's stored file. The chunks of a shard's files must be read in the order of its rows."""
        chunks = partial(self._verified, partial(self._chunks_of, position, record), record)
        image_columns = image_columns_of(record)
        name = record["payload_name"] or ""
        stored = self.artifacts.get(name)
        return Payload(record["payload_bytes"], record["sha256"], name.partition(".")[2], chunks, image_columns, stored)

    def read_file(self, position: int, record: Row) -> bytes:
        """Return one row's file, without reading those before it."""
        return b"".join(self._chunks_of(position, record))

    @contextmanager
    def writing(self, name: str) -> Iterator[Upload]:
        with self._storage.write(self._key_of(name)) as upload:
            yield upload
        self.artifacts[name] = upload.stored

    @abstractmethod
    def _chunks_of(self, position: int, record: Row) -> Iterable[bytes]: ...

    @property
    def _table(self) -> Stored:
        return self.artifacts[f"{self._name}.parquet"]

    def _verified(self, chunks: Callable[[], Iterable[bytes]], record: Row) -> Iterator[bytes]:
        digest = hashlib.sha256()
        for chunk in chunks():
            digest.update(chunk)
            yield chunk
        if digest.hexdigest() != record["sha256"]:
            raise StorageFailed(f"Sample {record['key']} has changed in the store; submit the job anew, not as a retry")


class _Tar(ShardFiles):
    _unread: Iterator[bytes] | None = None
    _chunk, _chunk_start = b"", 0

    def write_payloads(self, samples: Iterable[Sample]) -> None:
        with self.writing(f"{self._name}.tar") as upload:
            tar = TarWriter(upload, self._context.meter.beat)
            for record, payload in samples:
                if payload:
                    _add_sample(tar, record, payload)
            tar.finish()

    def read_file(self, position: int, record: Row) -> bytes:
        tar, start = self.artifacts[f"{self._name}.tar"], record["payload_offset"]
        return b"".join(self._storage.stream(tar.key, start, start + record["payload_bytes"]))

    def _chunks_of(self, position: int, record: Row) -> Iterator[bytes]:
        """Yield a row's file. One pass over the tar serves all of its rows."""
        self._unread = self._unread or self._storage.stream(self.artifacts[f"{self._name}.tar"].key)
        start, stop = record["payload_offset"], record["payload_offset"] + record["payload_bytes"]
        while True:
            yield self._chunk[max(start - self._chunk_start, 0) : stop - self._chunk_start]
            if self._chunk_start + len(self._chunk) >= stop or not (chunk := next(self._unread, b"")):
                return
            self._chunk, self._chunk_start = chunk, self._chunk_start + len(self._chunk)


def _add_sample(tar: TarWriter, record: Row, payload: Payload) -> None:
    key = record["key"]
    record["payload_name"] = f"{key}.{payload.extension}"
    record["payload_offset"] = tar.add(record["payload_name"], payload.size, payload.chunks())
    if "caption" in record:
        text = _as_text(record["caption"])
        tar.add(f"{key}.txt", len(text), [text])
    metadata = json_of(record)
    tar.add(f"{key}.json", len(metadata), [metadata])


def _as_text(caption: object) -> bytes:
    if isinstance(caption, str):
        return caption.encode()
    return caption or b"" if caption is None or isinstance(caption, bytes) else json_of(caption)


class _PlainFiles(ShardFiles):
    def write_payloads(self, samples: Iterable[Sample]) -> None:
        named = {record["payload_name"]: payload for record, payload in samples if payload}
        self.artifacts |= zip(named, mapped(self._store, named.items(), _STORING_THREADS), strict=True)

    def _store(self, named: tuple[str, Payload]) -> Stored:
        name, payload = named
        if payload.stored:
            return self._context.copy_artifact(name, payload.stored)
        with self._storage.write(self._context.artifact_key(name)) as upload:
            for chunk in payload.chunks():
                upload.write(chunk)
        self._context.meter.beat()
        return upload.stored

    def _chunks_of(self, position: int, record: Row) -> Iterable[bytes]:
        return self._storage.stream(self.artifacts[record["payload_name"]].key)


class _InParquet(ShardFiles):
    _cursor: parquet.RowCursor | None = None

    def write_payloads(self, samples: Iterable[Sample]) -> None:
        for record, payload in samples:
            if payload:
                record["payload_name"] = f"{record['key']}.{payload.extension}"

    def write_table(self, table: pa.Table, samples: Sequence[Sample]) -> None:
        schema = table.schema.append(pa.field(shards.PAYLOAD, pa.binary())).with_metadata(parquet.FORMAT)
        with (
            self.writing(f"{self._name}.parquet") as upload,
            # Most files are compressed already, and no two are alike.
            pq.ParquetWriter(upload, schema, compression="none", use_dictionary=False, write_statistics=False) as file,
        ):
            start, size, files = 0, 0, list[bytes | None]()
            for stop, (_, payload) in enumerate(samples, 1):
                files.append(b"".join(payload.chunks()) if payload else None)
                size += payload.size if payload else 0
                if size >= _ROW_GROUP_BYTES or stop == len(samples):
                    file.write_table(table[start:stop].append_column(shards.PAYLOAD, pa.array(files, pa.binary())))
                    self._context.meter.beat()
                    start, size, files = stop, 0, []

    def read_table(self, columns: list[str]) -> pa.Table:
        return parquet.open_parquet(self._opened(), self._name).read(columns, use_threads=False)

    def _chunks_of(self, position: int, record: Row) -> Iterable[bytes]:
        self._cursor = self._cursor or parquet.RowCursor(self._opened(), shards.PAYLOAD, self._name)
        return [self._cursor.at(position)]

    def _opened(self) -> IO[bytes]:
        return open_stored(self._storage, self._table)


FORMATS: dict[Format, type[ShardFiles]] = {"webdataset": _Tar, "files": _PlainFiles, "parquet": _InParquet}
