"""Turns a URL as people and servers write it into the one that is sent."""

import re
from urllib.parse import quote, urljoin, urlsplit

from yarl import URL

from muster.wire.uris import scheme_of
from muster_workers.net.errors import FetchError

_KEPT = "/:=&?~+!$,;'@()*"
_PLAIN_URL = re.compile(
    r"https?://[a-z0-9.-]+(?::\d{1,5})?(?=/)(?:[\w:=&?~+!$,;'@()*.-]++|/(?!\.)|%[0-9A-Fa-f]{2})*+", re.ASCII
)
_STRAY_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")


def parse_url(url: str) -> URL:
    """Return the URL to send, or raise `ValueError`. Existing escapes stay, since a signature depends on them."""
    if _PLAIN_URL.fullmatch(url):
        return URL(url, encoded=True)
    parts, parsed = urlsplit(url), URL(url)
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise ValueError(url)
    return URL.build(
        scheme=parsed.scheme,
        authority=parsed.raw_authority,
        path=_escaped(_without_dot_segments(parts.path)),
        query_string=_escaped(parts.query),
        encoded=True,
    )


def redirected(url: URL, location: str) -> URL:
    """Return where a `Location` leads. A login goes along only within its origin, or up to HTTPS on its host."""
    if scheme_of(target := urljoin(str(url), location)) not in ("http", "https"):
        raise FetchError("redirect", "redirected to something that is not an http(s) URL")
    new = parse_url(target)
    if has_login(url) and not has_login(new) and url.raw_host == new.raw_host:
        before, after = (url.scheme, url.port), (new.scheme, new.port)
        if before == after or (before, after) == (("http", 80), ("https", 443)):
            return new.with_user(url.user).with_password(url.password)
    return new


def has_login(url: URL) -> bool:
    return url.raw_user is not None or url.raw_password is not None


def _escaped(text: str) -> str:
    """Percent-encode the text. As in `requests`, a stray percent sign means that it has no escapes at all."""
    return quote(text, _KEPT if _STRAY_PERCENT.search(text) else f"%{_KEPT}", errors="surrogateescape")


def _without_dot_segments(path: str) -> str:
    """Resolve `.` and `..` as RFC 3986 does. `urljoin` would also drop empty segments, which an S3 key may have."""
    kept: list[str] = []
    for segment in path.split("/")[1:]:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    return "/".join(["", *kept, *[""] * path.endswith(("/.", "/.."))])
