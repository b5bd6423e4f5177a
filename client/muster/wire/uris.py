"""The URIs that `params` may hold."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from muster.wire.base import suggestion

_SCHEMES = ("file", "http", "https", "job", "s3")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")


def scheme_of(uri: str) -> str:
    """The scheme in lower case, or "" for a bare path."""
    match = _SCHEME.match(uri)
    return match[1].lower() if match else ""


def job_reference(uri: str) -> tuple[str, str] | None:
    """For `job://ID/NAME`, the id and the name. The name is empty for the job's whole dataset."""
    if scheme_of(uri) != "job":
        return None
    job_id, _, name = uri[len("job://") :].partition("/")
    return job_id, name


def _checked(uri: str) -> str:
    scheme = scheme_of(uri)
    if "\0" in uri:
        raise ValueError("must not hold a NUL character")
    if not scheme:
        if not uri.startswith("/"):
            raise ValueError(f"{uri!r} is a relative path; give an absolute path on the cluster, or a URI")
    elif scheme not in _SCHEMES:
        raise ValueError(f"unknown scheme {scheme!r}{suggestion(scheme, _SCHEMES)}")
    elif scheme == "file":
        if urlsplit(uri).netloc not in ("", "localhost"):
            raise ValueError("a file URI needs an absolute path, as in file:///data/urls.csv")
    elif not urlsplit(uri).netloc:
        raise ValueError(f"nothing is named after {scheme}://")
    return uri


Uri = Annotated[str, Field(min_length=1, max_length=8192), AfterValidator(_checked)]
