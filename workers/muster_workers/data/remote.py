"""Files that are not on this node: on S3, on the web, or among a job's artifacts."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from muster.wire.redaction import redact_uri
from muster_workers.failures import BadInput
from muster_workers.storage import Missing, Storage, Stored, open_storage
from muster_workers.storage.base import CHUNK_BYTES

if TYPE_CHECKING:
    from muster_workers.net.fetcher import Body, Fetcher


class Facts(NamedTuple):
    size: int
    version: str
    """Changes when the file does, as far as can be told."""


class Remote(ABC):
    @abstractmethod
    def stream(self, most_bytes: int) -> Iterator[bytes]:
        """All of it. `most_bytes` lets a source whose size is not known beforehand stop early."""

    @abstractmethod
    def facts(self) -> Facts | None:
        """None if it cannot be read in parts."""

    @abstractmethod
    def read(self, span: range) -> bytes: ...


class ArtifactFile(Remote):
    def __init__(self, storage: Storage, stored: Stored) -> None:
        self._storage = storage
        self._stored = stored

    def stream(self, most_bytes: int) -> Iterator[bytes]:
        return self._storage.verified_stream(self._stored)

    def facts(self) -> Facts:
        return Facts(self._stored.size, self._stored.sha256)

    def read(self, span: range) -> bytes:
        return b"".join(self._storage.stream(self._stored.key, span.start, span.stop))


class S3File(Remote):
    def __init__(self, uri: str) -> None:
        self._uri = uri
        bucket, _, self._key = uri.partition("://")[2].partition("/")
        self._storage = open_storage(f"s3://{bucket}")
        if not self._key:
            raise BadInput(f"{uri} does not name a file")

    def stream(self, most_bytes: int) -> Iterator[bytes]:
        with self._reported():
            yield from self._storage.stream(self._key)

    def facts(self) -> Facts:
        with self._reported():
            return Facts(*self._storage.describe(self._key)[1:])

    def read(self, span: range) -> bytes:
        with self._reported():
            return b"".join(self._storage.stream(self._key, span.start, span.stop))

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except Missing:
            raise BadInput(f"There is no object at {self._uri}") from None


class WebFile(Remote):
    def __init__(self, url: str, fetcher: "Fetcher") -> None:
        self._url = url
        self._fetcher = fetcher

    def stream(self, most_bytes: int) -> Iterator[bytes]:
        with self._fetched(None, most_bytes) as body:
            while chunk := body.file.read(CHUNK_BYTES):
                yield chunk

    def facts(self) -> Facts | None:
        try:
            with self._fetched(range(1), 1) as body:  # a server that ignores the range is cut off by the limit
                return Facts(body.whole_size, body.version) if body.whole_size else None
        except BadInput:
            return None

    def read(self, span: range) -> bytes:
        with self._fetched(span, len(span)) as body:
            return body.file.read()

    @contextmanager
    def _fetched(self, span: range | None, most_bytes: int) -> Iterator["Body"]:
        from muster_workers.net.fetcher import Terms  # aiohttp is slow to import

        for body in self._fetcher.fetch_all([self._url], Terms(most_bytes=most_bytes, span=span)):
            if isinstance(body, Exception):
                raise BadInput(f"Cannot fetch {redact_uri(self._url)}: {body}")
            yield body


class RangedFile(io.RawIOBase):
    """Each read is one request for exactly those bytes."""

    def __init__(self, remote: Remote, size: int) -> None:
        self._remote = remote
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        span = range(self._position, min(self._position + len(buffer), self._size))
        data = self._remote.read(span) if span else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
