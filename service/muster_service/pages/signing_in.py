"""Signing in and out of the jobs page, and the session cookie."""

import re
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs, quote, urlsplit

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute

from muster.wire.problems import Problem
from muster_service.api import auth, bodies
from muster_service.api.backend import Backend, BackendDep
from muster_service.api.problems import reply_to
from muster_service.pages.rendering import rendered
from muster_service.store import tickets
from muster_service.store.database import DatabaseUnavailable
from muster_service.store.tickets import Purpose, Ticket

_FORM_BYTES = 2**16
_OWN_PAGE = re.compile(r"/(?:(?:jobs/|leaderboard|usage|compare|\?)[!-~]*)?")


class PageRoute(APIRoute):
    """A route that refuses a form from another origin, and shows an error as a page. A 401 shows the sign-in page."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_page(request: Request) -> Response:
            try:
                _check_origin(request)
                return await handle(request)
            except Exception as error:
                problem = Problem.model_validate_json(bytes((await reply_to(request, error)).body))
                if isinstance(error, DatabaseUnavailable):
                    return rendered("outage.html", 503, outage=problem.detail, is_get=request.method == "GET")
            if problem.status != 401:
                return rendered("problem.html", problem.status, problem=problem, caller=request.scope.get("user"))
            reply = rendered("sign_in.html", 401, problem=problem, then=_wanted_by(request))
            reply.headers["WWW-Authenticate"] = "Bearer"
            return reply

        return handle_as_page


router = APIRouter(route_class=PageRoute, include_in_schema=False)


async def signed_in(request: Request, backend: BackendDep) -> None:
    """Authenticate the browser, and record the caller where the API's own checks look for it."""
    if "authorization" in request.headers:
        with suppress(HTTPException):  # the header may be meant for a proxy
            request.scope["user"] = await auth.caller_with(auth.bearer_of(request.headers), backend)
            return
    session = _session(request, backend)
    token_id = await backend.database.read(tickets.find, session) if session.secret else None
    caller = None if token_id is None else await auth.caller_of(token_id, backend)
    if caller is None:
        ended = "Your session has ended. You have signed out, or it has expired." * bool(session.secret)
        raise HTTPException(401, ended if token_id is None else "Your token has been revoked.")
    request.scope["user"] = caller


def page_router() -> APIRouter:
    """Return a router for pages that need a caller."""
    needs = [Depends(signed_in), Depends(auth.read_or_submit)]
    return APIRouter(route_class=PageRoute, include_in_schema=False, dependencies=needs)


@router.get("/sign-in")
async def follow_link(request: Request, backend: BackendDep, ticket: str = "", then: str = "") -> Response:
    if not ticket:
        raise HTTPException(401, "")
    token_id = await _consume(Ticket(Purpose.LINK, ticket, backend.admin_token), backend)
    caller = None if token_id is None else await auth.caller_of(token_id, backend)
    if caller is None:
        raise HTTPException(401, "That link has been used, or has expired.")
    return await _start_session(request, caller, backend, then)


@router.post("/sign-in")
async def sign_in(request: Request, backend: BackendDep, then: str = "") -> Response:
    form = parse_qs((await bodies.bytes_of(request, _FORM_BYTES, "paste the token alone")).decode(errors="replace"))
    caller = await auth.caller_with(form.get("token", [""])[0], backend)
    return await _start_session(request, caller, backend, then)


@router.post("/sign-out")
async def sign_out(request: Request, backend: BackendDep) -> Response:
    await _consume(_session(request, backend), backend)
    reply = RedirectResponse("/", 303)
    reply.delete_cookie(_cookie(request))
    return reply


async def _start_session(request: Request, caller: auth.Caller, backend: Backend, then: str) -> Response:
    # Once its cookie is replaced, no sign-out could end the old session.
    await _consume(_session(request, backend), backend)
    session = Ticket.new(Purpose.SESSION, backend.admin_token)
    await backend.database.write(tickets.add, session, caller.token_id)
    reply = RedirectResponse(then if _OWN_PAGE.fullmatch(then) else "/", 303)
    lifetime_s = tickets.LIFETIME_S[session.purpose]
    is_https = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
    reply.set_cookie(_cookie(request), session.secret, lifetime_s, secure=is_https, httponly=True, samesite="lax")
    return reply


async def _consume(ticket: Ticket, backend: Backend) -> str | None:
    """Consume the ticket and return its token's id. It reads first, so that a wrong ticket takes no write lock."""
    if await backend.database.read(tickets.find, ticket) is None:
        return None
    return await backend.database.write(tickets.consume, ticket)


def _wanted_by(request: Request) -> str:
    """Return the page to show after a sign-in. For a form, that is the page which had it."""
    if request.url.path == "/sign-in":
        return request.query_params.get("then", "/")
    path = quote(request.scope["path"])
    return f"{path}?{request.url.query}".removesuffix("?") if request.method == "GET" else path.rpartition("/")[0]


def _session(request: Request, backend: Backend) -> Ticket:
    return Ticket(Purpose.SESSION, request.cookies.get(_cookie(request), ""), backend.admin_token)


def _cookie(request: Request) -> str:
    """Return the cookie's name. It includes the port, or two services on one host would sign each other out."""
    return f"muster{request.url.port or ''}"


def _check_origin(request: Request) -> None:
    """Refuse a form from another origin. SameSite alone would accept one from another port of this host."""
    if request.method == "GET":
        return
    if site := request.headers.get("sec-fetch-site"):
        is_ours = site in ("same-origin", "none")
    else:
        is_ours = "origin" not in request.headers or urlsplit(request.headers["origin"]).netloc == request.url.netloc
    if not is_ours:
        raise HTTPException(403, "That form came from another site")
