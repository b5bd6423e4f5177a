"""What only a token with the `admin` scope may do."""

from collections.abc import Sequence
from typing import TypedDict, Unpack
from urllib.parse import quote

from muster._sdk.transport import Transport
from muster.wire.access import Caps, CapsPage, NewToken, TokenInfo, TokenPage


class CapOptions(TypedDict, total=False):
    cpus: float | None
    gpus: int | None
    memory_gb: float | None
    queued_jobs: int | None
    weight: float | None
    max_priority: int | None


class Admin:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def create_token(
        self, owner: str, scopes: Sequence[str] = ("read", "submit"), *, name: str | None = None
    ) -> NewToken:
        """Make a token. Its `secret` is in this reply alone."""
        body = {"owner": owner, "scopes": [scopes] if isinstance(scopes, str) else list(scopes), "name": name}
        return NewToken.model_validate_json(self._transport.call("POST", "/v1/tokens", json=body).content)

    def tokens(self) -> list[TokenInfo]:
        return TokenPage.model_validate_json(self._transport.call("GET", "/v1/tokens").content).tokens

    def revoke_token(self, id: str) -> None:
        """End a token, which fails from the next request on. Its owner's jobs go on."""
        self._transport.call("DELETE", f"/v1/tokens/{quote(id, safe='')}")

    def set_caps(self, owner: str, **caps: Unpack[CapOptions]) -> Caps:
        """Change the caps that are named, and keep the owner's others. None lifts a cap, and naming none lifts all."""
        reply = self._transport.call("PATCH" if caps else "PUT", f"/v1/caps/{quote(owner, safe='')}", json=caps)
        return Caps.model_validate_json(reply.content)

    def caps(self) -> list[Caps]:
        return CapsPage.model_validate_json(self._transport.call("GET", "/v1/caps").content).caps
