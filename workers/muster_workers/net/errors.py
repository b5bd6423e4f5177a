"""Why a fetch failed, and whether another try may help."""

import errno
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import aiohttp

from muster_workers.net.guard import BlockedAddress

NOT_TRIED = "not_tried"
REFUSALS = ("http_429", "http_503")

_LONGEST_RETRY_AFTER_S = 300
_NUMBER = re.compile(r"\d{1,12}(\.\d+)?")
_QUOTA_SPENT = re.compile(r";\s*r=0\s*;\s*t=(\d{1,12})")  # the only hint that the Hugging Face hub gives
_TRIES = {
    "timeout": 2,
    **dict.fromkeys(("connection", "truncated", "http_408", "http_425", "http_500", "http_502", "http_504"), 4),
    "dns": 5,
    "http_503": 5,
    "http_429": 9,  # Its pauses add up to about a minute, the usual window of a quota
}


@dataclass
class FetchError(Exception):
    error_class: str
    message: str
    retry_after_s: float = 0
    final: bool = False
    """Whether another try is of no use, whatever the error class."""

    def __str__(self) -> str:
        return self.message

    @property
    def most_tries(self) -> int:
        return 1 if self.final else _TRIES.get(self.error_class, 1)


def not_tried() -> FetchError:
    return FetchError(NOT_TRIED, "the job stopped early")


def check_size(size: int, most_bytes: int | None) -> None:
    if most_bytes is not None and size > most_bytes:
        limit = f"{most_bytes:,} bytes" if most_bytes % 2**20 else f"{most_bytes >> 20:,} MiB"
        raise FetchError("too_large", f"it is over the limit of {limit}")


def from_response(response: aiohttp.ClientResponse) -> FetchError:
    reason = (response.reason or "").encode(errors="replace").decode()
    error = FetchError(f"http_{response.status}", f"HTTP {response.status} {reason:.200}".strip())
    asked_s = _asked_pause_s(response.headers)
    if asked_s > _LONGEST_RETRY_AFTER_S:
        return FetchError(error.error_class, f"{error}, with a Retry-After of {asked_s:,.0f} s", asked_s, final=True)
    error.retry_after_s = max(asked_s, 0)
    return error


def from_exception(error: Exception) -> FetchError:
    match error:
        case TimeoutError():
            return FetchError("timeout", "the request took too long (see `request_timeout_s`)")
        case aiohttp.ClientConnectorDNSError():
            return FetchError("dns", f"cannot resolve {error.host}")
        case socket.gaierror():
            return FetchError("dns", str(error))
        case aiohttp.ClientHttpProxyError():
            return FetchError(f"http_{error.status}", f"the proxy answered HTTP {error.status}")
        case aiohttp.ClientSSLError():
            return FetchError("tls", str(error))
        case aiohttp.ClientConnectorError(errno=errno.EACCES) | BlockedAddress():
            return FetchError("blocked_address", str(error.strerror))
        case aiohttp.ClientPayloadError():
            return FetchError("truncated", "the body was cut short")
        case ValueError() | IndexError():  # yarl raises either
            return FetchError("bad_url", "not a valid http(s) URL")
        case aiohttp.ClientResponseError():
            return FetchError("connection", "the reply is not valid HTTP")
        case _:
            return FetchError("connection", str(error) or type(error).__name__)


def _asked_pause_s(headers: Mapping[str, str]) -> float:
    if _NUMBER.fullmatch(milliseconds := headers.get("Retry-After-Ms", "")):  # OpenAI's and Azure's finer figure
        return float(milliseconds) / 1000
    spent = _QUOTA_SPENT.search(headers.get("RateLimit", ""))
    return _seconds_until(headers.get("Retry-After", "")) or (int(spent[1]) if spent else 0)


def _seconds_until(retry_after: str) -> float:
    if _NUMBER.fullmatch(retry_after):
        return float(retry_after)
    with suppress(ValueError, TypeError, OverflowError):
        date = parsedate_to_datetime(retry_after)
        return (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds()  # asctime names no zone
    return 0
