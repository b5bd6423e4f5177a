"""Schedules requests. Each host has its own queue, so a slow one holds up no other."""

import asyncio
from contextlib import suppress
from heapq import heappop, heappush
from itertools import count

from muster_workers.net.errors import not_tried
from muster_workers.net.host_limiter import HostLimiter, SlowedHosts
from muster_workers.net.shared_state import SharedState

_FIRST_CONNECTIONS = 8
_REMEMBERED_HOSTS = 10_000


class Hosts:
    """The hosts of one fetcher, and the connections that they share. Make and use it on one event loop."""

    def __init__(self, shared: SharedState, connections: int, most_rate: float) -> None:
        self.free = connections
        self.connections = asyncio.Semaphore(connections)
        self.halted = asyncio.Event()
        """Once it is set, no request begins."""
        self.unpaused = asyncio.Event()
        self.unpaused.set()
        self._shared = shared
        self._most_rate = most_rate
        self._slowed = SlowedHosts(shared)
        self._by_name: dict[str, Host] = {}
        self._forget_at = _REMEMBERED_HOSTS

    def __getitem__(self, name: str) -> "Host":
        if name not in self._by_name:
            if len(self._by_name) > self._forget_at:
                self._by_name = {name: host for name, host in self._by_name.items() if host.is_in_use}
                self._forget_at = len(self._by_name) + _REMEMBERED_HOSTS
            self._by_name[name] = Host(self, HostLimiter(name, self._most_rate, self._shared, self._slowed))
        return self._by_name[name]

    async def sleep(self, seconds: float) -> bool:
        """Sleep, and return False if a halt ended the sleep early."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.halted.wait()
        return not self.halted.is_set()

    def check_not_halted(self) -> None:
        if self.halted.is_set():
            raise not_tried()


class Host:
    """One host's queue of requests, and its share of the connections."""

    def __init__(self, hosts: Hosts, limiter: HostLimiter) -> None:
        self.limiter = limiter
        self._hosts = hosts
        self._queue = _PriorityLock()
        self._busy = 0
        self._most_connections = _FIRST_CONNECTIONS
        """It grows by one for each request that has ended, so a host that hangs holds few connections."""
        self._request_ended = asyncio.Event()

    @property
    def is_in_use(self) -> bool:
        return bool(self._busy) or self._queue.is_locked

    async def acquire(self, priority: int) -> float:
        """Wait until a request may start, and return the current rate limit. Unless this raises, call `release`."""
        hosts = self._hosts
        await self._queue.acquire(priority)
        try:
            # A host never holds more connections than stay free, so some are left however many hosts are slow.
            while self._busy >= min(self._most_connections, max(hosts.free, 1)):
                self._request_ended.clear()
                await self._request_ended.wait()
            await hosts.unpaused.wait()
            hosts.check_not_halted()
            rate = await self.limiter.wait_for_slot(hosts.sleep)
            hosts.check_not_halted()
            await hosts.connections.acquire()
            hosts.free -= 1
            self._busy += 1
            return rate
        finally:
            self._queue.release()

    def release(self) -> None:
        self._busy -= 1
        self._most_connections += 1
        self._request_ended.set()
        self._hosts.free += 1
        self._hosts.connections.release()


class _PriorityLock:
    """A lock that goes to the waiter with the highest priority, and among equals to the first."""

    def __init__(self) -> None:
        self.is_locked = False
        self._waiters: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = count()

    async def acquire(self, priority: int) -> None:
        if self.is_locked:
            granted = asyncio.get_running_loop().create_future()
            heappush(self._waiters, (-priority, next(self._arrivals), granted))
            try:
                await granted
            except asyncio.CancelledError:
                if not granted.cancelled():
                    self.release()
                raise
        self.is_locked = True

    def release(self) -> None:
        while self._waiters:
            if not (granted := heappop(self._waiters)[2]).cancelled():
                granted.set_result(None)
                return
        self.is_locked = False
