"""The way to a URL: straight, or through the operator's proxy. The guard judges the target on both."""

from importlib.metadata import version
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from muster_workers.net.guard import AddressGuard


class Routes:
    """Made and used on one event loop."""

    def __init__(self, guard: AddressGuard) -> None:
        self._guard = guard
        # Not by aiohttp's `trust_env`, which would also send the operator's .netrc passwords.
        self._proxies = {scheme: url if "://" in url else f"http://{url}" for scheme, url in getproxies().items()}
        self._direct = _session(aiohttp.TCPConnector(limit=0, ttl_dns_cache=300, socket_factory=guard.socket_for))
        self._to_proxy = _session(aiohttp.TCPConnector(limit=0, ttl_dns_cache=300))

    async def close(self) -> None:
        await self._direct.close()
        await self._to_proxy.close()

    async def get(self, url: URL, headers: dict[str, str]) -> aiohttp.ClientResponse:
        """One request; a redirect is not followed."""
        proxy = self._proxies.get(url.scheme)
        if not proxy or proxy_bypass(url.host_port_subcomponent or ""):
            return await self._direct.get(url, headers=headers, allow_redirects=False)
        await self._guard.check_host(url.raw_host or "")
        return await self._to_proxy.get(url, headers=headers, allow_redirects=False, proxy=proxy)


def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(sock_connect=15, sock_read=60),
        auto_decompress=False,
        max_line_size=2**16,
        max_field_size=2**16,
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"User-Agent": f"muster/{version('muster-jobs')}", "Accept-Encoding": "identity"},
    )
