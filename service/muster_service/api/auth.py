"""Authentication of the caller, and checks of what the caller may access."""

import hmac
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Path, Query, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Send
from starlette.types import Scope as Connection

from muster.wire.access import ADMIN, OWNER_PATTERN, Scope
from muster_service.api.backend import NO_NUL, Backend, BackendDep
from muster_service.api.problems import reply_to
from muster_service.store import shares, tokens
from muster_service.store.database import DatabaseUnavailable


@dataclass(frozen=True)
class Caller:
    owner: str
    scopes: frozenset[str]
    token_id: str = ""
    """The token's id, which is empty for MUSTER_TOKEN."""

    @property
    def is_admin(self) -> bool:
        return Scope.ADMIN in self.scopes

    def require(self, scope: Scope, what: str) -> None:
        if scope not in self.scopes and not self.is_admin:
            has = ", ".join(each for each in Scope if each in self.scopes)
            raise HTTPException(403, f"{what} needs the `{scope}` scope, and this token has only: {has}")

    @property
    def reader(self) -> str | None:
        """The owner whose view of jobs the caller has, or None for an admin, who sees all."""
        return None if self.is_admin else self.owner

    def owner_filter(self, owner: str | None) -> str | None:
        """Return the owner to filter by, given the one that the request names. None means every owner."""
        if owner not in (None, self.owner):
            self.require(Scope.ADMIN, "Naming another owner")
        return owner if self.is_admin else self.owner


ADMIN_CALLER = Caller(ADMIN, frozenset(Scope))


class Authenticate:
    """Middleware that authenticates every request under /v1, before a route runs or reads the body."""

    def __init__(self, app: ASGIApp, backend: Backend) -> None:
        self._app = app
        self._backend = backend

    async def __call__(self, connection: Connection, receive: Receive, send: Send) -> None:
        app = self._app
        if connection["type"] == "http" and connection["path"].startswith("/v1"):
            try:
                secret = bearer_of(Headers(scope=connection))
                connection["user"] = await caller_with(secret, self._backend)
            except (HTTPException, DatabaseUnavailable) as error:
                app = await reply_to(Request(connection), error)
        await app(connection, receive, send)


def bearer_of(headers: Headers) -> str:
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise _unauthorized("Send the token as `Authorization: Bearer TOKEN`; the SDK reads MUSTER_TOKEN")
    return secret


async def caller_with(secret: str, backend: Backend) -> Caller:
    if hmac.compare_digest(secret.strip().encode(), backend.admin_token.encode()):
        return ADMIN_CALLER
    token = await backend.find_token(secret.strip())  # never cached, so that a revocation takes effect at once
    if token is None or token.revoked_at:
        raise _unauthorized("The token has been revoked" if token else "The token is wrong")
    return Caller(token.owner, frozenset(token.scopes), token.id)


async def caller_of(token_id: str, backend: Backend) -> Caller | None:
    """Return the caller who has the token with this id, or None if it has been revoked."""
    if token_id == ADMIN_CALLER.token_id:
        return ADMIN_CALLER
    token = await backend.database.read(tokens.unless_revoked, token_id)
    return Caller(token.owner, frozenset(token.scopes), token.id) if token else None


def _unauthorized(detail: str) -> HTTPException:
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


async def _caller(request: Request) -> Caller:
    caller: Caller = request.user
    return caller


CurrentCaller = Annotated[Caller, Depends(_caller)]


async def read_or_submit(request: Request) -> None:
    """Require the `read` scope for a GET, and the `submit` scope for any other method."""
    request.user.require(Scope.READ if request.method == "GET" else Scope.SUBMIT, "This request")


async def admin_only(caller: CurrentCaller) -> None:
    caller.require(Scope.ADMIN, "This request")


async def readable_job(job_id: str, caller: Caller, backend: Backend) -> str:
    if not caller.is_admin:
        await backend.database.read(shares.owner_of, job_id, caller.owner)
    return job_id


async def _job(
    job_id: Annotated[str, Path(alias="id", pattern=NO_NUL)],
    request: Request,
    caller: CurrentCaller,
    backend: BackendDep,
) -> str:
    """Let those with whom a job is shared make a GET, and nothing else."""
    if caller.is_admin:
        return job_id
    owner = await backend.database.read(shares.owner_of, job_id, caller.owner)
    if owner != caller.owner and request.method != "GET":
        raise HTTPException(403, f"Job {job_id} is shared with you for reading. Only {owner} may change or retry it")
    return job_id


async def _other_job(other: Annotated[str, Path(pattern=NO_NUL)], caller: CurrentCaller, backend: BackendDep) -> str:
    return await readable_job(other, caller, backend)


OtherJobId = Annotated[str, Depends(_other_job)]
JobId = Annotated[str, Depends(_job)]
"""A job's id from the path, after a check that the caller may do this to the job. Every route takes the id this way."""

OwnerQuery = Annotated[str | None, Query(pattern=OWNER_PATTERN, description="Only an admin may name another owner.")]
