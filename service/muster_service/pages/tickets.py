"""What a browser holds in place of a token.

A cookie goes to every port of its host, and a link stays in a history. So a ticket opens only these pages, and expires.
"""

import hmac
import re
import time

from muster_service.api.auth import OPERATOR, Caller
from muster_service.store import tokens
from muster_service.store.database import Database

LINK_S = 86_400
SESSION_S = 7 * 86_400

_TICKET = re.compile(r"([0-9a-z]*)\.([0-9]{1,12})\.([0-9a-f]{64})")


def for_a_link(admin_token: str, lasting_s: int = LINK_S) -> str:
    return _ticket("", int(time.time()) + lasting_s, _link_key(admin_token))


async def is_of_a_link(ticket: str, admin_token: str, database: Database) -> bool:
    return await holder(ticket, _link_key(admin_token), database) == OPERATOR


async def issue(caller: Caller, admin_token: str, database: Database) -> str:
    found = await _signer(caller.token_id, admin_token, database)
    return _ticket(caller.token_id, int(time.time()) + SESSION_S, found[1]) if found else ""


async def holder(ticket: str, admin_token: str, database: Database) -> Caller | None:
    """None if it is wrong or has expired, or if its token has been revoked."""
    if not (parts := _TICKET.fullmatch(ticket)) or int(parts[2]) < time.time():
        return None
    found = await _signer(parts[1], admin_token, database)
    return found[0] if found and hmac.compare_digest(ticket, _ticket(parts[1], int(parts[2]), found[1])) else None


async def _signer(token_id: str, admin_token: str, database: Database) -> tuple[Caller, str] | None:
    """Each token signs its own tickets, so that nobody's ticket helps to guess the admin's token."""
    if not token_id:
        return OPERATOR, admin_token
    found = await database.read(tokens.with_hash, token_id)
    return found and (Caller(found[0].owner, frozenset(found[0].scopes), token_id), found[1])


def _link_key(admin_token: str) -> str:
    """Not a session's, or following one's own cookie as a link would renew it for ever."""
    return f"link {admin_token}"


def _ticket(token_id: str, expires: int, key: str) -> str:
    signed = f"{token_id}.{expires}"
    return f"{signed}.{hmac.digest(key.encode(), signed.encode(), 'sha256').hex()}"
