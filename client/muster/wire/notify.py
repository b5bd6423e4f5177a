"""A webhook that is called when a job ends, as Standard Webhooks has it."""

import base64
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from muster.wire import limits
from muster.wire.base import Reply, Request
from muster.wire.uris import is_web_url

_KEY_BYTES = range(16, 257)


class Notify(Request):
    url: str = Field(max_length=limits.URL_CHARACTERS, repr=False)
    """It gets a POST. Only its host is ever shown, since its path may be a credential."""
    secret: str = Field(max_length=512, repr=False)
    """`whsec_` and then a key in base64, which signs each request. It is never shown."""

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @field_validator("url")
    @classmethod
    def _is_a_url(cls, url: str) -> str:
        if not is_web_url(url):
            raise ValueError("must be an http(s) URL without spaces")
        return url

    @field_validator("secret")
    @classmethod
    def _holds_a_key(cls, secret: str) -> str:
        try:
            if len(key_in(secret)) in _KEY_BYTES:
                return secret.strip()
        except ValueError:
            pass
        raise ValueError("must be whsec_ and then 16 to 256 bytes in base64, as from `openssl rand -base64 32`")


def key_in(secret: str) -> bytes:
    encoded = secret.strip().removeprefix("whsec_")
    return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)


class Notification(Reply):
    """How far the call of a job's webhook has got."""

    state: Literal["pending", "delivered", "failed"] = "pending"
    tries: int = 0
    error: str | None = None
    """Why the last try failed."""
