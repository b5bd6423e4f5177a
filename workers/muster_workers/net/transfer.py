"""One file's bytes, or a span of them, over as many requests as it takes. It never joins parts of two versions."""

import re
from collections.abc import Callable
from typing import NamedTuple

import aiohttp
from yarl import URL

from muster.wire import limits
from muster_workers.net.coding import decoded_body, is_coded
from muster_workers.net.errors import FetchError, check_size
from muster_workers.net.sinks import Sink

BAD_RANGE = "bad_range"
WORTH_RESUMING_BYTES = 2**16

_OVERLAP_BYTES = 2**12
_CONTENT_RANGE = re.compile(r"bytes (\d{1,18})-(\d{1,18})/(\d{1,18})")


class Served(NamedTuple):
    """What a reply told of the whole file."""

    size: int | None
    version: str
    content_type: str
    in_part: bool
    url: URL
    """After redirects."""


class Transfer:
    def __init__(self, sink: Sink, most_bytes: int | None, span: range | None = None, of: Served | None = None) -> None:
        """With `of`, the span must come from that very file. One that starts at 0 may bring the whole file instead."""
        self.served = of
        self.received = 0
        self._sink = sink
        self._most_bytes = most_bytes
        self._span = span
        self._is_pinned = of is not None or bool(span and span.start)
        self._may_resume = True
        self._asked: range | None = None
        self._tail = b""

    @property
    def can_resume(self) -> bool:
        return bool(self.served and self.served.size and self._may_resume and self.received >= WORTH_RESUMING_BYTES)

    def headers(self) -> dict[str, str]:
        """For the next request."""
        self._asked = self._span
        if self.served and self.can_resume:
            # Where the server names no version, the bytes before the cut are fetched again and compared.
            wanted, overlap = self._wanted(self.served), 0 if self.served.version else _OVERLAP_BYTES
            self._asked = range(wanted.start + self.received - overlap, wanted.stop)
        if self._asked is None:
            return {}
        return {"Range": f"bytes={self._asked.start}-{self._asked.stop - 1}"}

    def takes(self, status: int) -> bool:
        """A 204, or a 206 that nobody asked for, is not the file."""
        return status in (200, 203) or (status in (206, 416) and self._asked is not None)

    async def receive(self, response: aiohttp.ClientResponse, on_bytes: Callable[[int], None]) -> Served:
        """Raises `FetchError`. If that is worth another try, call `headers` again."""
        coded = is_coded(response)
        served = await (self._go_on(response, coded) if response.status > 203 else self._begin(response, coded))
        most_bytes = self._most_bytes or served.size or limits.FETCHED_INPUT_BYTES
        async for chunk in decoded_body(response) if coded else response.content.iter_any():
            check_size(self.received + len(chunk), most_bytes)
            await self._sink.write(chunk)
            self.received += len(chunk)
            if not served.version:
                self._tail = (self._tail + chunk[-_OVERLAP_BYTES:])[-_OVERLAP_BYTES:]
            on_bytes(len(chunk))
        if served.size is not None and self.received != len(self._wanted(served)):
            raise FetchError("truncated", "the body was cut short")
        return served

    def _wanted(self, served: Served) -> range:
        whole = range(served.size or 0)
        return whole[self._span.start : self._span.stop] if self._span and served.in_part else whole

    async def _begin(self, response: aiohttp.ClientResponse, coded: bool) -> Served:
        if self._is_pinned:
            raise FetchError(BAD_RANGE, "the server sent the whole file in place of a range")
        check_size(response.content_length or 0, self._most_bytes or limits.DOWNLOADED_FILE_BYTES)
        self._span = None
        self.served = _served(response, None if coded else response.content_length, in_part=False)
        await self._start_over(self.served.size)
        return self.served

    async def _go_on(self, response: aiohttp.ClientResponse, coded: bool) -> Served:
        given = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if coded or not given or self._asked is None or int(given[1]) != self._asked.start:
            raise self._mismatch("the server sent another range than was asked for")
        served = _served(response, int(given[3]), in_part=self._span is not None)
        if self.served and (served.size, served.version) != (self.served.size, self.served.version):
            raise self._mismatch("the file changed while it was being fetched")
        if int(given[2]) >= self._asked.stop or (response.content_length or 0) > len(self._asked):
            raise self._mismatch("the server sent more than the range that was asked for")
        check_size(served.size or 0, limits.DOWNLOADED_FILE_BYTES)
        self.served = served
        if self._asked == self._span:
            await self._start_over(served.size)
        elif not served.version and await _next_bytes(response, _OVERLAP_BYTES) != self._tail:
            raise self._mismatch("the file changed while it was being fetched")
        return served

    async def _start_over(self, size: int | None) -> None:
        self.received, self._tail = 0, b""
        await self._sink.begin(size)

    def _mismatch(self, message: str) -> FetchError:
        if self._span is not None:
            return FetchError(BAD_RANGE, message)
        self._may_resume = False
        return FetchError("truncated", f"the body was cut short, and then {message}")


def _served(response: aiohttp.ClientResponse, size: int | None, *, in_part: bool) -> Served:
    # A weak tag does not promise the same bytes.
    tag = response.headers.get("ETag", "")
    version = tag if tag and not tag.startswith("W/") else response.headers.get("Last-Modified", "")
    content_type = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    return Served(size, version, content_type, in_part, response.url)


async def _next_bytes(response: aiohttp.ClientResponse, count: int) -> bytes:
    try:
        return await response.content.readexactly(count)
    except EOFError:
        raise FetchError("truncated", "the body was cut short") from None
