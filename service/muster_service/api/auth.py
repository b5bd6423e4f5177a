"""The bearer token."""

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from muster_service.api.problems import problem_response


class RequireToken:
    """Middleware, so that no route under /v1 can forget it and no body is read before it."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"].startswith("/v1"):
            scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer":
                app = _refusal("Send the token as `Authorization: Bearer TOKEN`; the SDK reads MUSTER_TOKEN")
            elif not hmac.compare_digest(token.strip().encode(), self._token):
                app = _refusal("The token is wrong")
        await app(scope, receive, send)


def _refusal(detail: str) -> ASGIApp:
    return problem_response(401, detail, {"WWW-Authenticate": "Bearer"})
