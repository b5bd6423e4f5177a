"""Fetches many URLs at once, for callers that are not asynchronous."""

import asyncio
import hashlib
import random
import re
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TypeVar
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
import uvloop
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_after_attempt
from yarl import URL

from muster.wire.uris import scheme_of
from muster_workers.failures import StorageFailed
from muster_workers.net import errors
from muster_workers.net.coding import decoded_body
from muster_workers.net.errors import FetchError
from muster_workers.net.guard import AddressGuard
from muster_workers.net.routes import Routes

T = TypeVar("T")

_CONNECTIONS = 32
_TRIES = 4
_MOST_REDIRECTS = 10
_LONGEST_PAUSE_S = 30
# Together these bound a rank's memory: larger bodies wait for their turn on disk.
_READ_AHEAD = 256
_IN_MEMORY_BYTES = 2**19
_KEPT_IN_URLS = "%/:=&?~+!$,;'@()*[]"


@dataclass(frozen=True)
class Terms:
    timeout_s: float | None = None
    most_bytes: int | None = None
    span: range | None = None
    """The bytes that are wanted. A server may send the whole file instead."""


@dataclass(frozen=True)
class Body:
    file: IO[bytes]
    size: int
    sha256: str
    content_type: str
    whole_size: int | None = None
    """Of the file, if this is only the span that was asked for."""
    version: str = ""


class Fetcher:
    """Runs its own event loop on a thread, so that a slow consumer times no request out."""

    def __init__(self, guard: AddressGuard, on_activity: Callable[[], None]) -> None:
        self._on_activity = on_activity
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="fetcher", daemon=True)
        self._thread.start()
        self._slots = asyncio.Semaphore(_CONNECTIONS)
        self._routes = self._submit(_open_routes(guard)).result()

    def close(self) -> None:
        self._submit(self._shut_down()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def fetch_all(self, urls: Iterable[str], terms: Terms) -> Iterator[Body | FetchError]:
        """Yield each URL's body or error, in order. A body is closed when the next is asked for."""
        pending: deque[Future[Body | FetchError]] = deque()
        for url in urls:
            pending.append(self._submit(self._fetch(url, terms)))
            if len(pending) >= _READ_AHEAD:
                yield from _lent(pending.popleft().result())
        while pending:
            yield from _lent(pending.popleft().result())

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _shut_down(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._routes.close()

    async def _fetch(self, url: str, terms: Terms) -> Body | FetchError:
        retrying = AsyncRetrying(
            retry=retry_if_exception(lambda e: isinstance(e, FetchError) and errors.is_transient(e.error_class)),
            stop=stop_after_attempt(_TRIES),
            wait=_pause,
            reraise=True,
        )
        try:
            return await retrying(self._try, url, terms)
        except FetchError as error:
            return error

    async def _try(self, url: str, terms: Terms) -> Body:
        try:
            async with self._slots, asyncio.timeout(terms.timeout_s):
                return await self._follow(url, terms)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise errors.from_exception(error) from error
        finally:
            self._on_activity()

    async def _follow(self, url: str, terms: Terms) -> Body:
        """aiohttp would follow redirects itself, but it rewrites their escapes and so breaks signatures."""
        headers = {"Range": f"bytes={terms.span.start}-{terms.span.stop - 1}"} if terms.span else {}
        for _ in range(_MOST_REDIRECTS + 1):
            async with await self._routes.get(_parsed(url), headers) as response:
                if response.status in (200, 203):  # a 204 or a 206 is not the whole file
                    return await self._receive(response, terms.most_bytes)
                if response.status == 206 and terms.span:
                    whole_size = _whole_size(response, terms.span)
                    return replace(await self._receive(response, len(terms.span)), whole_size=whole_size)
                if response.status not in (301, 302, 303, 307, 308) or "Location" not in response.headers:
                    raise errors.from_response(response)
                url = urljoin(url, response.headers["Location"])
            if scheme_of(url) not in ("http", "https"):
                raise FetchError("redirect", "redirected to something that is not an http(s) URL")
        raise FetchError("redirect", f"more than {_MOST_REDIRECTS} redirects")

    async def _receive(self, response: aiohttp.ClientResponse, most_bytes: int | None) -> Body:
        _check_size(response.content_length or 0, most_bytes)
        file = SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115 (the consumer closes it)
        digest = hashlib.sha256()
        try:
            async for chunk in decoded_body(response):
                _check_size(file.tell() + len(chunk), most_bytes)
                digest.update(chunk)
                _spool(file, chunk)
                self._on_activity()
        except BaseException:
            file.close()
            raise
        size = file.tell()
        file.seek(0)
        version = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
        return Body(file, size, digest.hexdigest(), response.content_type, version=version)


async def _open_routes(guard: AddressGuard) -> Routes:
    return Routes(guard)


def _parsed(url: str) -> URL:
    """Escape what must be, and leave existing escapes alone: a signed URL depends on them."""
    parts, parsed = urlsplit(url), URL(url)
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise ValueError(url)
    return URL.build(
        scheme=parsed.scheme,
        authority=parsed.raw_authority,
        path=quote(parts.path, _KEPT_IN_URLS, errors="surrogateescape"),
        query_string=quote(parts.query, _KEPT_IN_URLS, errors="surrogateescape"),
        encoded=True,
    )


def _whole_size(response: aiohttp.ClientResponse, span: range) -> int:
    given = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
    if not given or int(given[1]) != span.start:
        raise FetchError("bad_range", "the server sent another range than was asked for")
    return int(given[2])


def _check_size(size: int, most_bytes: int | None) -> None:
    if most_bytes is not None and size > most_bytes:
        raise FetchError("too_large", f"it is over the limit of {most_bytes / 2**20:,.0f} MiB")


def _spool(file: IO[bytes], chunk: bytes) -> None:
    try:
        file.write(chunk)
    except OSError as error:  # our disk, not the row's fault
        raise StorageFailed(f"Cannot write to the node's temporary folder: {error.strerror}") from error


def _pause(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    asked = error.retry_after_s if isinstance(error, FetchError) else 0
    return min(max(asked, 0) + random.uniform(0.1, 0.2) * 2.0**state.attempt_number, _LONGEST_PAUSE_S)


def _lent(fetched: Body | FetchError) -> Iterator[Body | FetchError]:
    if isinstance(fetched, FetchError):
        yield fetched
    else:
        with fetched.file:
            yield fetched
