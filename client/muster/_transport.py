"""HTTP for the SDK: the token, retries, and error replies as exceptions."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import httpx
from pydantic import ValidationError

from muster.errors import BadRequest, Conflict, Forbidden, NotFound, OverCap, RequestError, Unauthorized, Unavailable
from muster.wire.base import Page
from muster.wire.problems import Problem
from muster.wire.redaction import redact

P = TypeVar("P", bound=Page)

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


class Transport:
    """Every request is retried, so each must be safe to repeat; submits carry an idempotency key."""

    def __init__(self, url: str, token: str | None, retry_s: float) -> None:
        self._shown_url = redact(url)
        self._retry_s = retry_s
        self._reached = False
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=httpx.Timeout(90, connect=10),  # outlasts a 60 s long poll
            follow_redirects=True,  # httpx drops the token on the way to a presigned URL
        )

    def close(self) -> None:
        self._http.close()

    def call(self, method: str, path: str, **options: Any) -> httpx.Response:
        """`path` may also be a presigned URL, which does not get the token."""
        request = self._http.build_request(method, path, **options)
        if not path.startswith("/"):
            request.headers.pop("Authorization", None)
        return self._send(request, stream=False)

    def pages(self, path: str, page_type: type[P], **query: Any) -> Iterator[P]:
        while True:
            page = page_type.model_validate_json(self.call("GET", path, params=query).content)
            yield page
            if page.next_cursor is None:
                return
            query["cursor"] = page.next_cursor

    @contextmanager
    def stream(self, path: str, **options: Any) -> Iterator[httpx.Response]:
        response = self._send(self._http.build_request("GET", path, **options), stream=True)
        try:
            yield response
        except httpx.TransportError as error:
            raise Unavailable(f"The connection to {self._shown_url} broke: {error}") from error
        finally:
            response.close()

    def _send(self, request: httpx.Request, *, stream: bool) -> httpx.Response:
        failing_since = None
        pause = 0.1
        while True:
            try:
                response = self._http.send(request, stream=stream)
                self._reached = True
                if response.is_success:
                    return response
                response.read()
                problem = _problem_in(response)
                if not _may_pass(response):
                    raise _REFUSALS.get(response.status_code, RequestError)(problem)
                trouble = problem.detail
            except httpx.TransportError as error:
                trouble = f"{str(error) or type(error).__name__}. {self._advice(error.request.url)}"
            failing_since = failing_since or time.monotonic()
            # An address that has never answered is more likely wrong than restarting.
            patience = self._retry_s if self._reached else min(self._retry_s, 2)
            if time.monotonic() + pause - failing_since > patience:
                raise Unavailable(f"Muster at {self._shown_url} is unavailable: {trouble}")
            time.sleep(pause)
            pause = min(pause * 2, 2)

    def _advice(self, unreachable: httpx.URL) -> str:
        if unreachable.netloc == self._http.base_url.netloc:
            return "Is `muster serve` running there?"
        return (
            f"Its store at {unreachable.netloc.decode()} is out of reach; the operator can set MUSTER_PUBLIC_STORE_URL"
        )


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
