"""Why a fetch failed, and whether another try may help."""

import errno
import socket
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import aiohttp

from muster_workers.net.guard import BlockedAddress

_TRANSIENT_CLASSES = {"connection", "dns", "timeout", "truncated"} | {
    f"http_{status}" for status in (408, 425, 429, 500, 502, 503, 504)
}


@dataclass
class FetchError(Exception):
    error_class: str
    message: str
    retry_after_s: float = 0

    def __str__(self) -> str:
        return self.message


def is_transient(error_class: str) -> bool:
    return error_class in _TRANSIENT_CLASSES


def from_response(response: aiohttp.ClientResponse) -> FetchError:
    reason = (response.reason or "").encode(errors="replace").decode()
    return FetchError(
        f"http_{response.status}",
        f"HTTP {response.status} {reason}".strip(),
        _seconds_until(response.headers.get("Retry-After", "")),
    )


def from_exception(error: Exception) -> FetchError:
    match error:
        case TimeoutError():
            return FetchError("timeout", "the request timed out")
        case aiohttp.ClientConnectorDNSError():
            return FetchError("dns", f"cannot resolve {error.host}")
        case socket.gaierror():
            return FetchError("dns", "cannot resolve the host, to judge its address before the proxy gets it")
        case aiohttp.ClientHttpProxyError():
            return FetchError(f"http_{error.status}", f"the proxy answered HTTP {error.status}")
        case aiohttp.ClientSSLError():
            return FetchError("tls", str(error))
        case aiohttp.ClientConnectorError(errno=errno.EACCES) | BlockedAddress():
            return FetchError("blocked_address", str(error.strerror))
        case aiohttp.ClientPayloadError():
            return FetchError("truncated", "the body was cut short")
        case ValueError():
            return FetchError("bad_url", "not a valid http(s) URL")
        case aiohttp.ClientResponseError():
            return FetchError("connection", "the reply is not valid HTTP")
        case _:
            return FetchError("connection", str(error) or type(error).__name__)


def _seconds_until(retry_after: str) -> float:
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError, TypeError):
        return (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds()
    return 0
