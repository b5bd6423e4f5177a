"""HTTP for the SDK: the token, retries, and error replies as exceptions."""

import time
from collections.abc import Iterator
from typing import Any, TypeVar

import httpx
from pydantic import ValidationError

from muster._sdk.feeds import Feed
from muster.errors import (
    BadRequest,
    Conflict,
    Forbidden,
    MusterError,
    NotFound,
    OverCap,
    RequestError,
    Unauthorized,
    Unavailable,
)
from muster.wire.base import Page
from muster.wire.jobs import SHA256_HEADER, VERSION_HEADER
from muster.wire.problems import Problem
from muster.wire.redaction import redact

P = TypeVar("P", bound=Page)
T = TypeVar("T")

_REFUSALS = {
    400: BadRequest,
    401: Unauthorized,
    403: Forbidden,
    404: NotFound,
    409: Conflict,
    413: BadRequest,
    422: BadRequest,
    429: OverCap,
}


class RetryPolicy:
    """Judges each try at one request: it has succeeded, is refused, or is worth another after a pause."""

    def __init__(self, transport: "Transport", retry_s: float | None = None) -> None:
        self._transport = transport
        self._retry_s = transport.retry_s if retry_s is None else retry_s
        self._failing_since: float | None = None
        self._pause_s = 0.05

    def after_reply(self, response: httpx.Response) -> float:
        """Return the pause before another try after this error reply, or raise its error."""
        problem = _problem_in(response)
        if not _may_pass(response):
            raise _REFUSALS.get(response.status_code, RequestError)(problem)
        return self._pause(problem.detail)

    def after_error(self, error: httpx.TransportError) -> float:
        place, advice = error.request.url.netloc, "Is `muster serve` running there?"
        if place != httpx.URL(self._transport.url).netloc:
            advice = f"Its store at {place.decode()} is out of reach; the operator can set MUSTER_PUBLIC_STORE_URL"
        return self._pause(f"{str(error) or type(error).__name__}. {advice}")

    def _pause(self, trouble: str) -> float:
        transport, self._pause_s = self._transport, min(self._pause_s * 2, 2)
        self._failing_since = self._failing_since or time.monotonic()
        # An address that has never answered is more likely wrong than restarting.
        limit_s = self._retry_s if transport.has_answered else min(self._retry_s, 2)
        if time.monotonic() + self._pause_s - self._failing_since > limit_s:
            raise Unavailable(f"Muster at {redact(transport.url)} is unavailable: {trouble}")
        return self._pause_s


class Transport:
    """Sends requests and retries them, so each must be safe to repeat. Submits carry an idempotency key."""

    def __init__(self, url: str, token: str | None, retry_s: float) -> None:
        self.url = url
        self.retry_s = retry_s
        self.has_answered = False
        self.options: dict[str, Any] = {
            "base_url": url,
            "headers": {"Authorization": f"Bearer {token}"} if token else {},
            "timeout": httpx.Timeout(90, connect=10),  # outlasts a 60 s long poll
            "follow_redirects": True,
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=20),  # each wait holds one
        }
        self._http = httpx.Client(**self.options, event_hooks={"request": [_keep_token_from_store]})

    @property
    def is_open(self) -> bool:
        return not self._http.is_closed

    def close(self) -> None:
        self._http.close()

    def call(self, method: str, path: str, *, retry_s: float | None = None, **options: Any) -> httpx.Response:
        """Send a request, with retries. `path` may also be a presigned URL, which does not get the token."""
        self.check_open()
        request, retry_policy = self._http.build_request(method, path, **options), RetryPolicy(self, retry_s)
        if not path.startswith("/"):
            request.headers.pop("Authorization", None)
        may_be_done = False
        while True:
            try:
                response = self._http.send(request)
                self.has_answered = True
                if response.is_success:
                    return self._if_musters(response)
                if may_be_done and _is_gone(response):
                    return response
                may_be_done |= response.status_code >= 500
                time.sleep(retry_policy.after_reply(response))
            except httpx.TransportError as error:
                may_be_done |= not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                time.sleep(retry_policy.after_error(error))

    def pages(self, path: str, page_type: type[P], method: str = "GET", /, **query: Any) -> Iterator[P]:
        while True:
            page = page_type.model_validate_json(self.call(method, path, params=query).content)
            yield page
            if page.next_cursor is None:
                return
            query["cursor"] = page.next_cursor

    def follow(self, feed: Feed[T]) -> Iterator[T]:
        self.check_open()
        retry_policy = RetryPolicy(self)
        while request := feed.next_request():
            try:
                with self._http.stream("GET", **request) as response:
                    if not response.is_success:
                        response.read()
                        time.sleep(retry_policy.after_reply(response))
                        continue
                    retry_policy = RetryPolicy(self)
                    for chunk in response.iter_bytes():
                        yield from feed.take(chunk)
                yield from feed.finish()
            except httpx.TransportError as error:
                time.sleep(retry_policy.after_error(error))

    def _if_musters(self, response: httpx.Response) -> httpx.Response:
        """Return the reply if it is Muster's. A wrong port, or a proxy's sign-in page, answers 200 to anything."""
        first = (response.history or [response])[0]
        is_file = SHA256_HEADER in first.headers or VERSION_HEADER in first.headers
        is_data = first.request.method != "PUT" and response.status_code != 204 and not is_file
        if is_data and not response.headers.get("Content-Type", "").startswith(("application/json", "text/plain")):
            raise MusterError(
                f"What answers at {redact(self.url)} is not Muster; check the URL, and any proxy before it"
            )
        return response

    def check_open(self) -> None:
        if not self.is_open:
            raise MusterError("This client has been closed; fetch what you need inside its `with` block")


def _keep_token_from_store(request: httpx.Request) -> None:
    """Take the token off a request to the store. httpx does so only for another host, and one may serve both."""
    if b"X-Amz-Signature=" in request.url.query:
        request.headers.pop("Authorization", None)


def _is_gone(response: httpx.Response) -> bool:
    """Return whether a deletion found nothing, as the repeat of one that worked does. A revoked token stays listed."""
    deletes = response.request.method == "DELETE" and "/v1/tokens/" not in response.request.url.path
    return deletes and response.status_code == 404 and not _may_pass(response)


def _may_pass(response: httpx.Response) -> bool:
    if response.status_code == 404:  # which Ray Serve's proxy answers by itself while the API is starting
        return "/-/routes" in response.text
    return response.status_code >= 500 and response.status_code != 507  # a full disk stays full


def _problem_in(response: httpx.Response) -> Problem:
    try:
        return Problem.model_validate_json(response.content)
    except ValidationError:
        detail = f"HTTP {response.status_code}: {redact(response.text[:2000]):.200}"
        return Problem(title=response.reason_phrase, status=response.status_code, detail=detail)
