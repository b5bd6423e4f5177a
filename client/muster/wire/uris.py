"""The URIs that `params` may hold."""

import re
from pathlib import Path, PurePosixPath
from typing import Annotated, NamedTuple
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, Field

from muster.wire import limits
from muster.wire.base import suggestion

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".gif",
    ".bmp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
    ".jp2",
)

AUDIO_SUFFIXES = (".aac", ".aif", ".aiff", ".flac", ".m4a", ".mp3", ".ogg", ".opus", ".sph", ".wav")

SAMPLE_SUFFIXES = (
    *IMAGE_SUFFIXES,
    *AUDIO_SUFFIXES,
    *(".mid", ".midi"),
    *(".avi", ".mkv", ".mov", ".mp4", ".mpg", ".webm"),
    *(".dcm", ".h5", ".mat", ".nii", ".nii.gz", ".npy", ".npz", ".ply", ".pt", ".safetensors"),
    *(".json", ".pdf", ".txt", ".xml"),
)
"""The usual endings of a sample's own file: images, audio, video, arrays and documents."""

CHECKPOINTS = "checkpoints/"
"""What the name in a `job://` URI starts with if it is a checkpoint's."""

HUB_DATASET_FORM = "hf://datasets/ORG/NAME[@REVISION][/PATH]"

_SCHEMES = ("file", "http", "https", "job", "s3", "upload")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_UPLOAD = re.compile(r"(?i:upload)://([0-9a-f]{64})/(?!\.*(?:/|$))([^/]{1,255})(?:/(.*))?", re.DOTALL)
_HUB_DATASET = re.compile(
    r"(?i:hf)://datasets/(\w[\w.-]*/\w[\w.-]*)(?:@(refs/(?:convert|pr)/\w[\w.-]*|(?:[\w.+-]|%2[Ff])+))?(?:/(.*))?",
    re.ASCII | re.DOTALL,
)


class HubReference(NamedTuple):
    """A dataset on the Hugging Face hub, or a file or folder in it."""

    repo: str
    revision: str | None
    path: str

    @property
    def uri(self) -> str:
        revision = f"@{self.revision.replace('/', '%2F')}" if self.revision else ""
        return f"hf://datasets/{self.repo}{revision}/{self.path}".removesuffix("/")


class UploadReference(NamedTuple):
    sha256: str
    name: str
    member: str | None
    """A path inside the upload, which is then a zip. It is empty for the whole of it as a folder."""


def scheme_of(uri: str) -> str:
    """Return the scheme in lower case, or "" for a bare path."""
    match = _SCHEME.match(uri)
    return match[1].lower() if match else ""


def is_web_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        is_http = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return is_http and " " not in url and url.isprintable()


def local_path(uri: str) -> Path | None:
    match scheme_of(uri):
        case "":
            return Path(uri)
        case "file":
            return Path(unquote(urlsplit(uri).path))
    return None


def inner_path(text: str) -> PurePosixPath | None:
    """Return the path, or None if it leads out of the folder that it starts from."""
    path = PurePosixPath(text.replace("\\", "/"))  # as some Windows tools write it
    return None if path.is_absolute() or ".." in path.parts else path


def job_reference(uri: str) -> tuple[str, str] | None:
    """Return the id and the name in `job://ID/NAME`. The name is empty for the job's whole dataset."""
    if scheme_of(uri) != "job":
        return None
    job_id, _, name = uri[len("job://") :].partition("/")
    return job_id, name


def upload_reference(uri: str) -> UploadReference | None:
    """Parse `upload://SHA256/NAME`, perhaps with `/MEMBER` after it. Return None for any other URI."""
    match = _UPLOAD.fullmatch(uri)
    return UploadReference(match[1], match[2], match[3]) if match else None


def hub_reference(uri: str) -> HubReference | None:
    """Parse `hf://datasets/ORG/NAME[@REVISION][/PATH]`. Return None for any other URI."""
    if not (match := _HUB_DATASET.fullmatch(uri)):
        return None
    revision = unquote(match[2]) if match[2] else None
    if revision and (".." in revision or revision.startswith("/")):  # It becomes a path in the hub's cache.
        return None
    return HubReference(match[1], revision, (match[3] or "").strip("/"))


def checked_uri(uri: str) -> str:
    scheme = scheme_of(uri)
    if "\0" in uri or (scheme == "file" and "%00" in uri):
        raise ValueError("must not hold a NUL character")
    if scheme in ("http", "https") and any(map(str.isspace, urlsplit(uri).netloc)):
        raise ValueError("has a space before its path; write one as %20")
    if not scheme:
        if not uri.startswith("/"):
            raise ValueError(f"{uri!r} is a relative path; give an absolute path on the cluster, or a URI")
    elif scheme not in _SCHEMES:
        raise ValueError(f"unknown scheme {scheme!r}{suggestion(scheme, _SCHEMES)}")
    elif scheme == "file":
        if urlsplit(uri).netloc not in ("", "localhost") or not urlsplit(uri).path:
            raise ValueError("a file URI needs an absolute path, as in file:///data/urls.csv")
        if "?" in uri or "#" in uri:
            raise ValueError("in a file URI, write ? as %3F and # as %23")
    elif scheme == "upload":
        if not upload_reference(uri):
            raise ValueError("write upload://SHA256/NAME, as `POST /v1/uploads` gives it")
    elif not urlsplit(uri).netloc:
        raise ValueError(f"nothing is named after {scheme}://")
    return uri


def _checked_data_uri(uri: str) -> str:
    if scheme_of(uri) != "hf":
        return checked_uri(uri)
    if not (hub_reference(uri) and uri.isprintable()):
        raise ValueError(f"write {HUB_DATASET_FORM}")
    return uri


def _checked_output(uri: str) -> str:
    if scheme_of(uri) not in ("", "file", "s3"):
        raise ValueError("must be a folder on the cluster, or s3://BUCKET/PREFIX")
    return uri


Uri = Annotated[str, Field(min_length=1, max_length=limits.URL_CHARACTERS), AfterValidator(checked_uri)]
DataUri = Annotated[str, Field(min_length=1, max_length=limits.URL_CHARACTERS), AfterValidator(_checked_data_uri)]
"""A `Uri`, or a dataset on the hub."""
OutputUri = Annotated[Uri, AfterValidator(_checked_output)]
