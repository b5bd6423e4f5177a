"""An OpenAI-compatible server, which serves an `openai:` model."""

import json
import re
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, ValidationInfo, field_validator

from muster.wire import limits
from muster.wire.base import Request
from muster.wire.redaction import HIDDEN
from muster.wire.uris import is_web_url

OPTIONAL_FIELDS = ("seed", "stop", "temperature", "top_p")
"""The fields that Muster sets, but leaves out if `extra_body` has them as null. Some models refuse them."""

_SET_BY = {
    "model": "`model`",
    **dict.fromkeys(("prompt", "messages"), "`prompt`"),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "n_predict"), "`generation.max_new_tokens`"),
    **{name: f"`generation.{name}`" for name in ("n", "stop", "temperature", "top_p")},
    "seed": "`seed`",
    **dict.fromkeys(("stream", "stream_options", "echo", "logprobs"), "Muster"),
}
_EXAMPLE = "https://llm.example.com/v1"
_VISIBLE_ASCII = re.compile(r"[!-~]*")


class Endpoint(Request):
    url: str = Field(max_length=limits.URL_CHARACTERS)
    """It ends in `/v1`."""
    api_key: str | None = Field(None, max_length=limits.API_KEY_CHARACTERS, repr=False)
    """It is sent as a bearer token, and never shown."""
    concurrency: int = Field(8, ge=1, le=4096)
    """The most requests that the whole job has open at once."""
    extra_body: dict[str, JsonValue] = {}
    """More fields for each request, such as `top_k`. A null leaves out `seed`, `stop`, `temperature` or `top_p`."""

    @field_validator("url")
    @classmethod
    def _is_a_base_url(cls, url: str) -> str:
        # No message quotes the URL, since it may hold a secret.
        if not is_web_url(url):
            raise ValueError(f"must be an http(s) URL without spaces, as in {_EXAMPLE}")
        if "?" in url or "#" in url:
            raise ValueError("must have no query or fragment; a key goes in `api_key`")
        if not urlsplit(url).path.removesuffix("/").endswith("/v1"):
            raise ValueError(f"must end in /v1, as in {_EXAMPLE}; Muster adds /completions or /chat/completions")
        return url.removesuffix("/")

    @field_validator("api_key")
    @classmethod
    def _fits_in_a_header(cls, key: str | None, info: ValidationInfo) -> str | None:
        key = (key or "").strip()  # A key that was read from a file ends in a line break.
        if key == HIDDEN:
            raise ValueError(f"is {HIDDEN}, which is how Muster shows a key; give the key itself")
        if not _VISIBLE_ASCII.fullmatch(key):
            raise ValueError("must be the key alone, without `Bearer`, spaces, line breaks or non-ASCII characters")
        if key and "@" in urlsplit(info.data.get("url", "")).netloc:
            raise ValueError("cannot go with a login in `url`, since both need the Authorization header")
        return key or None

    @field_validator("extra_body")
    @classmethod
    def _only_adds(cls, fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name in sorted(fields.keys() & _SET_BY.keys()):
            if name not in OPTIONAL_FIELDS:
                raise ValueError(f"cannot have {name!r}, which is set by {_SET_BY[name]}")
            if fields[name] is not None:
                raise ValueError(f"can have {name!r} only as null, to leave it out; it is set by {_SET_BY[name]}")
        if len(json.dumps(fields)) > limits.EXTRA_BODY_BYTES:
            raise ValueError(f"is over the limit of {limits.EXTRA_BODY_BYTES >> 10} KiB")
        return fields
