"""Fetches URLs: waits for the host's rate limit, follows redirects, and retries where that may help."""

import asyncio
import math
import random
import resource
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import aiohttp
from yarl import URL

from muster_workers.base.failures import JobFailure
from muster_workers.net import errors
from muster_workers.net.coding import body_of
from muster_workers.net.cookies import Cookies
from muster_workers.net.credentials import HostHeaders
from muster_workers.net.errors import FetchError
from muster_workers.net.guard import AddressGuard
from muster_workers.net.hosts import Host, Hosts
from muster_workers.net.loop import LoopThread
from muster_workers.net.opt_outs import RobotsTxt, check_robots_tags
from muster_workers.net.routes import Routes
from muster_workers.net.shared_state import SharedState
from muster_workers.net.sinks import Declined, InMemory, Sink
from muster_workers.net.transfer import WORTH_RESUMING_BYTES, Served, Transfer
from muster_workers.net.urls import has_login, parse_url, redirected

T = TypeVar("T")

_MOST_REDIRECTS = 30  # as in `requests`
_LONGEST_PAUSE_S = 30
_ROBOTS_TXT_BYTES = 2**22
# Without `timeout_s`, a request has this long, and gets more time with each byte that arrives.
_BASE_TIMEOUT_S = 30
_SLOWEST_BYTES_PER_S = 50_000
_UNKNOWN_SIZE_S = 600


@dataclass(frozen=True)
class Politeness:
    """How a fetcher treats the hosts that it asks."""

    connections: int = 32
    dns_lookups: int = 8
    per_host_rps: float | None = None
    timeout_s: float | None = None
    headers: HostHeaders = field(default_factory=lambda: HostHeaders({}))
    opt_out_tags: frozenset[str] = frozenset()
    robots_txt: bool = False
    own_endpoint: str | None = None


@dataclass(slots=True)
class _Request:
    url: str
    transfer: Transfer
    final_url: URL | None = None
    """Where the URL's redirects have led before."""
    cookies: Cookies | None = None
    obeys_opt_outs: bool = True
    failures: int = 0
    refusals: tuple[str, ...] = ()
    refused_by: Host | None = None


class Posted(NamedTuple):
    status: int
    body: bytes
    error: FetchError | None
    """What the status and the headers say, unless the status is 200."""


class Fetcher:
    """An HTTP client with its own event loop. Pass its coroutines to `run`."""

    def __init__(
        self, guard: AddressGuard, shared: SharedState, politeness: Politeness, on_activity: Callable[[], None]
    ) -> None:
        async def routes() -> Routes:
            return Routes(guard, politeness.dns_lookups, politeness.own_endpoint)

        _allow_many_sockets()
        self.in_flight = 0
        """How many fetches have begun and not ended."""
        self._politeness = politeness
        self._on_activity = on_activity
        self._loop = LoopThread()
        self._routes = self.run(routes())
        self._hosts = Hosts(shared, politeness.connections, politeness.per_host_rps or math.inf)
        self._robots_txt = RobotsTxt(self._fetch_robots_txt) if politeness.robots_txt else None

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return self.start(work).result()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return self._loop.start(work)

    def set_paused(self, is_paused: bool) -> None:
        """Hold back the requests that have not begun, or let them go. Call this on the fetcher's own thread."""
        if is_paused:
            self._hosts.unpaused.clear()
        else:
            self._hosts.unpaused.set()

    def halt(self) -> None:
        """Let the requests that are under way finish, and begin no other."""
        self._loop.call_soon(self._hosts.halted.set)

    def close(self) -> None:
        self._loop.close(self._routes.close)

    async def fetch(
        self, url: str, sink: Sink, most_bytes: int | None, span: range | None = None, of: Served | None = None
    ) -> Served:
        """Fetch the URL into the sink, or raise `FetchError` after the last try. See `Transfer` for `span`, `of`."""
        request = _Request(url, Transfer(url, sink, most_bytes, span, of))
        if of:
            request.final_url, request.cookies = of.url, of.cookies
        self.in_flight += 1
        try:
            return await self._fetch_with_retries(request)
        finally:
            self.in_flight -= 1

    async def post(self, url: str, headers: Mapping[str, str], body: bytes, most_bytes: int) -> Posted:
        """Send one request at once, and read its whole reply. Raise `FetchError` if none comes.

        The caller limits the rate and the time, and decides on another try.
        """
        try:
            await self._routes.prepare(target := parse_url(url))
            async with await self._routes.post(target, headers, body) as response:
                received = bytearray()
                async for chunk in (await body_of(response, "", is_from_start=True)).chunks:
                    errors.check_size(len(received) + len(chunk), most_bytes)
                    received += chunk
                error = None if response.status == 200 else errors.from_response(response)
                return Posted(response.status, bytes(received), error)
        except FetchError:
            raise
        except aiohttp.ConnectionTimeoutError:
            raise FetchError("connection", "the host does not accept a connection") from None
        except Exception as error:
            raise errors.from_exception(error) from None

    async def _fetch_robots_txt(self, url: str) -> bytes:
        await self._fetch_with_retries(
            _Request(url, Transfer(url, text := InMemory(), _ROBOTS_TXT_BYTES), obeys_opt_outs=False)
        )
        return bytes(text)

    async def _fetch_with_retries(self, request: _Request) -> Served:
        furthest = 0
        while True:
            try:
                return await self._follow(request)
            except FetchError as error:
                failure = replace(error)  # without its traceback, which holds the reply
            except (JobFailure, Declined):
                raise
            except Exception as error:  # whatever a reply makes a library raise costs one row, not the job
                failure = errors.from_exception(error)
            self._on_activity()
            if request.final_url and failure.error_class.startswith("http_") and failure.most_tries == 1:
                request.final_url = None  # a signed link expires
                continue
            if request.transfer.can_resume and request.transfer.received >= furthest + WORTH_RESUMING_BYTES:
                furthest, request.failures = request.transfer.received, 0
            request.failures += 1
            if request.failures >= failure.most_tries:
                if request.refused_by and failure.error_class in errors.REFUSALS:
                    request.refused_by.limiter.note_given_up(failure)
                raise failure
            if not await self._hosts.sleep(_pause_s(request.failures, failure.retry_after_s)):
                raise failure

    async def _follow(self, request: _Request) -> Served:
        """Follow the redirects to the file. aiohttp would rewrite their escapes, and so break signatures."""
        first = parse_url(request.url)
        url = request.final_url if request.final_url and not has_login(first) else first
        for hops in range(_MOST_REDIRECTS + 1):
            await self._routes.prepare(url)
            allowed_rate = math.inf
            if self._robots_txt and request.obeys_opt_outs:
                allowed_rate = await self._robots_txt.allowed_rate(url)
            host = self._hosts[url.host_port_subcomponent or ""]
            host.limiter.most_rate = min(host.limiter.most_rate, allowed_rate)
            rate = await host.acquire(priority=request.failures + hops)  # Fetches that have begun go first.
            try:
                outcome = await self._send(url, first, request, host, rate)
            finally:
                host.release()
            if isinstance(outcome, Served):
                outcome.cookies = request.cookies
                return outcome
            url = redirected(url, outcome)
        raise FetchError("redirect", f"more than {_MOST_REDIRECTS} redirects")

    async def _send(self, url: URL, first: URL, request: _Request, host: Host, rate: float) -> Served | str:
        """Send one request, and return what was served, or the `Location` of a redirect."""
        politeness, transfer = self._politeness, request.transfer
        headers = {**politeness.headers.for_request(url, first), **transfer.headers()}
        if request.cookies:
            request.cookies.add_to(headers, url)
        async with (
            asyncio.timeout(politeness.timeout_s or _BASE_TIMEOUT_S) as deadline,
            await self._routes.get(url, headers) as response,
        ):
            if response.status in (429, 503):
                error = errors.from_response(response)
                request.refused_by, request.refusals = host, (*request.refusals, error.error_class)
                host.limiter.note_refused(error, rate, len(request.refusals))
                raise error
            host.limiter.note_accepted(request.refusals[-1] if request.refused_by is host else None)
            if transfer.takes(response.status):
                if request.obeys_opt_outs:
                    check_robots_tags(response.headers.getall("X-Robots-Tag", ()), politeness.opt_out_tags)
                return await transfer.receive(response, self._deadline_extender(deadline, transfer))
            if response.status in (301, 302, 303, 307, 308) and "Location" in response.headers:
                if "Set-Cookie" in response.headers:
                    request.cookies = request.cookies or Cookies()
                    request.cookies.take(response.headers.getall("Set-Cookie"), url)
                return response.headers["Location"]
            raise errors.from_response(response)

    def _deadline_extender(self, deadline: asyncio.Timeout, transfer: Transfer) -> Callable[[int], None]:
        """Return a callback that extends the deadline as bytes arrive."""
        extra_s, clock = 0.0, asyncio.get_running_loop().time
        began = clock()

        def on_bytes(count: int) -> None:
            nonlocal extra_s
            self._on_activity()
            extra_s += count / _SLOWEST_BYTES_PER_S
            if extra_s > 2 and self._politeness.timeout_s is None and not deadline.expired():
                may_be_endless = transfer.served is None or transfer.served.size is None
                latest = min(clock() + _BASE_TIMEOUT_S, began + _UNKNOWN_SIZE_S if may_be_endless else math.inf)
                deadline.reschedule(min((deadline.when() or 0) + extra_s, latest))
                extra_s = 0

        return on_bytes


def _pause_s(failures: int, asked_s: float) -> float:
    backoff_s = min(random.uniform(0.1, 0.2) * 2.0**failures, _LONGEST_PAUSE_S)
    return asked_s + random.uniform(0, 0.2) if asked_s else backoff_s


def _allow_many_sockets() -> None:
    """Raise the limit on open files to its maximum. The usual soft limit is only 1,024."""
    with suppress(OSError, ValueError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
