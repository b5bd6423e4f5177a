"""Buffers fetched files, in whatever order they arrive, until their shard is written."""

import hashlib
import os
import tempfile
import threading
from collections.abc import Iterator
from typing import IO

from muster_workers.base.failures import on_temporary_disk
from muster_workers.base.meter import Meter
from muster_workers.kinds.download.outcomes import Checksums, Large, Row

MEMORY_BYTES = 112 * 2**20
DISK_BYTES = 2**32
_LARGE_BYTES_WHEN_FULL = 2**20


class SpoolUsage:
    """The bytes that all of a rank's spools hold."""

    def __init__(self) -> None:
        self.in_memory = 0
        self.on_disk = 0
        self.lock = threading.Lock()


class Spool:
    """One shard's buffer. It keeps bytes in memory up to the rank's limit, and then in one temporary file."""

    def __init__(self, usage: SpoolUsage) -> None:
        self._usage = usage
        self._file: IO[bytes] | None = None
        self._in_memory = self._on_disk = 0

    @property
    def is_full(self) -> bool:
        return self._usage.on_disk > DISK_BYTES

    def close(self) -> None:
        self._count(-self._in_memory, -self._on_disk)
        if self._file:
            self._file.close()

    def keep(self, chunk: bytes) -> bytes | range:
        """Store the chunk, and return what `read` takes: the chunk itself, or its byte range in the file."""
        if self._usage.in_memory < MEMORY_BYTES:
            self._count(len(chunk), 0)
            return chunk
        with on_temporary_disk():
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(chunk)
            self._file.flush()
        self._count(0, len(chunk))
        return range(self._on_disk - len(chunk), self._on_disk)

    def drop(self, parts: list[bytes | range]) -> None:
        self._count(-sum([len(part) for part in parts if isinstance(part, bytes)]), 0)

    def read(self, part: bytes | range) -> bytes:
        if isinstance(part, bytes):
            return part
        assert self._file is not None
        with on_temporary_disk():
            return os.pread(self._file.fileno(), len(part), part.start)

    def _count(self, in_memory: int, on_disk: int) -> None:
        with self._usage.lock:
            self._in_memory += in_memory
            self._on_disk += on_disk
            self._usage.in_memory += in_memory
            self._usage.on_disk += on_disk


class Spooled:
    """The sink for one row's file. Past `large_bytes`, or sooner if the spool is full, it raises `Large`."""

    __slots__ = ("_checksums", "_digest", "_large_bytes", "_meter", "_parts", "_row", "_spool", "size")

    def __init__(self, spool: Spool, row: Row, large_bytes: int | None, meter: Meter) -> None:
        self._spool = spool
        self._row = row
        self._large_bytes = large_bytes
        self._meter = meter
        self._parts: list[bytes | range] = []

    async def begin(self, size: int | None) -> None:
        self.clear()
        self._check_size(size or 0)

    async def write(self, chunk: bytes) -> None:
        self._check_size(self.size + len(chunk))
        self._checksums.update(chunk)
        self._meter.beat()
        self._meter.bytes += len(chunk)
        self._keep(chunk)

    def verify(self) -> None:
        self._checksums.verify(self.sha256)

    def replace_with(self, data: bytes) -> None:
        self.clear()
        self._keep(data)

    def clear(self) -> None:
        if self._parts:
            self._spool.drop(self._parts)
        self._parts, self.size, self._digest, self._checksums = [], 0, hashlib.sha256(), Checksums(self._row)

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()

    def chunks(self) -> Iterator[bytes]:
        return map(self._spool.read, self._parts)

    def take(self) -> Iterator[bytes]:
        """Yield the chunks for the last time, which frees their memory."""
        parts, self._parts = self._parts, []
        self._spool.drop(parts)
        return map(self._spool.read, parts)

    def _keep(self, chunk: bytes) -> None:
        self._digest.update(chunk)
        self._parts.append(self._spool.keep(chunk))
        self.size += len(chunk)

    def _check_size(self, size: int) -> None:
        if self._large_bytes is not None and size > (
            _LARGE_BYTES_WHEN_FULL if self._spool.is_full else self._large_bytes
        ):
            raise Large(size)
