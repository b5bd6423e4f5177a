"""The routes for tokens, sign-in links and caps."""

from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request

from muster.wire.access import (
    OWNER_PATTERN,
    Caps,
    CapsPage,
    CapsRequest,
    Identity,
    NewToken,
    Scope,
    SignInLink,
    TokenPage,
    TokenRequest,
    file_system_id,
)
from muster.wire.requests import parse
from muster_service.api import bodies, openapi
from muster_service.api.auth import CurrentCaller
from muster_service.api.backend import NO_NUL, Backend, BackendDep
from muster_service.store import caps, tickets, tokens
from muster_service.store.tickets import Purpose, Ticket

for_anybody = APIRouter()
for_admins = APIRouter()

OwnerPath = Annotated[str, Path(pattern=OWNER_PATTERN)]


@for_anybody.get("/whoami")
async def whoami(caller: CurrentCaller, backend: BackendDep) -> Identity:
    settings = backend.settings
    return Identity(
        owner=caller.owner,
        scopes=[scope for scope in Scope if scope in caller.scopes],
        caps=await backend.database.read(caps.get, caller.owner),
        paths=None if caller.is_admin else list(settings.confinement(caller.owner).allowed),
        file_system_id=None if settings.ray_address else file_system_id(),
    )


@for_anybody.post("/sign-in-links", status_code=201)
async def create_sign_in_link(caller: CurrentCaller, backend: BackendDep) -> SignInLink:
    """Make a link to the jobs page that works once. Append `&then=/jobs/ID` to have it lead to a job."""
    caller.require(Scope.READ, "The jobs page")
    ticket = Ticket.new(Purpose.LINK, backend.admin_token)
    expires_at = await backend.database.write(tickets.add, ticket, caller.token_id)
    return SignInLink(path=f"/sign-in?ticket={ticket.secret}", expires_at=datetime.fromtimestamp(expires_at, UTC))


@for_admins.post("/tokens", status_code=201, openapi_extra=openapi.json_body(TokenRequest))
async def create_token(http: Request, backend: BackendDep) -> NewToken:
    """Create a token. Its secret is in this reply, and cannot be read again."""
    return await backend.database.write(tokens.create, parse(TokenRequest, await bodies.json_of(http)))


@for_admins.get("/tokens")
async def list_tokens(backend: BackendDep) -> TokenPage:
    return TokenPage(tokens=await backend.database.read(tokens.list_all))


@for_admins.delete("/tokens/{id}", status_code=204)
async def revoke_token(token_id: Annotated[str, Path(alias="id", pattern=NO_NUL)], backend: BackendDep) -> None:
    """Revoke a token. The owner's jobs keep running, and the request is safe to repeat."""
    await backend.database.write(tokens.revoke, token_id)


@for_admins.get("/caps")
async def list_caps(backend: BackendDep) -> CapsPage:
    return CapsPage(caps=await backend.database.read(caps.list_all))


@for_admins.put("/caps/{owner}", openapi_extra=openapi.CAPS_BODY)
async def set_caps(owner: OwnerPath, http: Request, backend: BackendDep) -> Caps:
    """Replace all of the owner's caps. Jobs that already run are left alone."""
    return await _put_caps(backend, owner, parse(CapsRequest, await bodies.json_of(http)).model_dump())


@for_admins.patch("/caps/{owner}", openapi_extra=openapi.CAPS_BODY)
async def change_caps(owner: OwnerPath, http: Request, backend: BackendDep) -> Caps:
    """Change the caps that the body names, and keep the others. Null removes a cap."""
    named = parse(CapsRequest, await bodies.json_of(http)).model_dump(exclude_unset=True)
    return await _put_caps(backend, owner, named)


async def _put_caps(backend: Backend, owner: str, named: dict[str, Any]) -> Caps:
    limits = await backend.database.write(caps.put, Caps(owner=owner, **named))
    backend.scheduler.wake()
    return limits
