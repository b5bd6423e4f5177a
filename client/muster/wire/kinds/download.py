"""`download`: fetch many files into a dataset."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from muster.wire import limits
from muster.wire.base import Encoding, Line, Params, Request, Result, added_field
from muster.wire.specs import KindSpec
from muster.wire.uris import DataUri, OutputUri, checked_uri, scheme_of

Format = Literal["webdataset", "files", "parquet"]

_MUSTERS_HEADERS = {"accept-encoding", "connection", "content-length", "host", "range", "transfer-encoding"}


def _checked_manifest(uri: str) -> str:
    """Return the manifest as a URI. `hf:REPO`, as models are named, is taken for `hf://REPO`."""
    return "hf://" + uri[3:].removeprefix("//") if uri.startswith("hf:") else checked_uri(uri)


def _checked_host(host: str) -> str:
    match = re.fullmatch(r"(?:[\w-]{1,63}(?:\.[\w-]{1,63})*|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?", host, re.ASCII)
    if not match or int(match[1] or 0) > 65_535:
        raise ValueError("write HOST or HOST:PORT, such as data.example.com, with no scheme or path")
    return host.lower()


def _checked_headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]{1,128}", name, re.ASCII):
            raise ValueError("a header's name is a word like Authorization, with no colon or space")
        if name.lower() in _MUSTERS_HEADERS:
            raise ValueError(f"Muster sets {name} itself")
        if not re.fullmatch(r"[ -~]{1,8192}", value.strip()):
            raise ValueError(f"the value of {name} must be 1 to 8,192 printable ASCII characters")
    return {name: value.strip() for name, value in headers.items()}


class Resize(Request):
    size: int = Field(ge=1, le=8192)
    mode: Literal["keep_ratio", "keep_ratio_largest", "center_crop", "border"] = "keep_ratio"
    """As in img2dataset: the shorter side becomes `size`; or the longer; or a square is cut out, or padded."""
    only_if_bigger: bool = False
    format: Literal["jpg", "png", "webp"] = "jpg"
    quality: int = Field(95, ge=1, le=100)


def _as_resize(value: Any) -> Any:
    return {"size": value} if type(value) is int else value


class Excluded(Request):
    """A dataset, with the params by which `evaluate` would find it."""

    data: DataUri
    split: Line | None = None
    subset: Line | None = None
    encoding: Encoding | None = None


def as_exclusions(value: Any) -> list[Any]:
    """Return `exclude` in full. One dataset may be given without the list, and a URI stands for `{"data": URI}`."""
    listed = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [dict(each) if isinstance(each, Mapping | Excluded) else {"data": each} for each in listed]


class DownloadParams(Params):
    manifest: (
        Annotated[str, Field(min_length=1, max_length=limits.URL_CHARACTERS), AfterValidator(_checked_manifest)] | None
    ) = None
    """A list or table of URLs, or a folder of them. Or the files themselves: an S3 prefix, or `hf://REPO`."""
    urls: list[Annotated[str, Field(max_length=limits.URL_CHARACTERS)]] | None = Field(
        None, min_length=1, max_length=limits.INLINE_URLS
    )
    patterns: list[Line] | None = Field(None, min_length=1, max_length=100)
    """Which files of an S3 prefix or a repository to fetch, such as `data/*.parquet`."""
    revision: Line | None = None
    """Of a repository."""
    encoding: Encoding | None = added_field(None)
    """Of a manifest that is text but not UTF-8, such as `cp1250`. A byte order mark overrides it."""
    url_column: Line | None = None
    caption_column: Line = "caption"
    format: Format = "webdataset"
    shard_size: int = Field(1000, ge=1, le=limits.SHARD_ROWS)
    """Rows in each shard."""
    output: OutputUri | None = None
    """A folder or S3 prefix that gets a copy of the dataset."""
    content: Literal["any", "image"] = "any"
    resize: Annotated[Resize | None, BeforeValidator(_as_resize, json_schema_input_type=Resize | int | None)] = None
    """A number stands for `{"size": N}`."""
    dedupe: Literal["url", "content"] | None = added_field(None)
    """Keep only the first row with each URL, or also only the first with each file's bytes."""
    exclude: Annotated[
        list[Excluded], BeforeValidator(as_exclusions, json_schema_input_type=list[Excluded | str] | Excluded | str)
    ] = added_field([], max_length=limits.EXCLUDED_DATASETS)
    """Datasets, such as a test set. A file whose bytes are in one of them is left out."""
    min_size: int | None = added_field(None, ge=1, le=limits.IMAGE_PIXELS)
    """Leave out an image whose shorter side has fewer pixels, before any resizing."""
    max_aspect_ratio: float | None = added_field(None, ge=1)
    """Leave out an image whose longer side is more than this many times its shorter one."""
    max_bytes: int | None = Field(None, ge=1, le=limits.DOWNLOADED_FILE_BYTES)
    """Of one file."""
    max_failure_rate: float = Field(0.25, ge=0, le=1)
    """The job fails if a larger share of its rows does."""
    request_timeout_s: float | None = Field(None, gt=0, le=86_400)
    """For one whole request, body included. By default 30 s, and a second more for each 50 kB that arrives."""
    per_host_rps: float | None = Field(None, ge=0.001, le=10**6)
    """Requests a second to one host, over all workers."""
    connections: int = Field(256, ge=1, le=4096)
    """Requests in flight on each worker. One host gets half of them at most."""
    dns_lookups: int | None = Field(None, ge=1, le=1024)
    """At once on each worker. By default the workers share 16, and each has at least 4."""
    headers: dict[
        Annotated[str, AfterValidator(_checked_host)], Annotated[dict[str, str], AfterValidator(_checked_headers)]
    ] = Field({}, max_length=1000)
    """By host. They go to no other, and are hidden in replies and logs."""
    robots_txt: bool = False
    opt_out_tags: list[Line] = Field(["noai", "noimageai", "noindex", "noimageindex"], max_length=100)
    """A file whose `X-Robots-Tag` has one of these is not stored."""

    @property
    def wants_images(self) -> bool:
        return self.content == "image" or any((self.resize, self.min_size, self.max_aspect_ratio))

    @property
    def is_from_hub(self) -> bool:
        return scheme_of(self.manifest or "") == "hf"

    def uris(self) -> dict[str, str]:
        excluded = {f"exclude.{number}.data": each.data for number, each in enumerate(self.exclude)}
        return {name: uri for name, uri in {"manifest": self.manifest, "output": self.output}.items() if uri} | excluded

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.manifest is None) == (self.urls is None):
            raise ValueError("give either `manifest` or `urls`")
        if self.patterns and scheme_of(self.manifest or "") not in ("s3", "hf"):
            raise ValueError("`patterns` needs an S3 prefix or an hf:// repository as `manifest`")
        if self.revision and not self.is_from_hub:
            raise ValueError("`revision` needs an hf:// repository as `manifest`")
        return self


class DownloadResult(Result):
    rows: int
    succeeded: int
    filtered: int = 0
    """Rows that `dedupe`, `exclude`, `min_size` or `max_aspect_ratio` left out. They are no failures."""
    failed: int
    not_tried: int
    """Rows that were left because the job stopped early."""
    bytes: int
    shards: int
    errors: dict[str, int]
    """Failed rows by error class."""
    filtered_by: dict[str, int] = {}
    """Filtered rows by reason."""
    dataset: str
    """The URI to give another job as its `data`."""
    revision: str | None
    """The commit of a repository."""
    warnings: list[str]


SPEC = KindSpec(
    name="download",
    params=DownloadParams,
    result=DownloadResult,
    implementation="muster_workers.kinds.download.kind:Download",
    examples={
        "download": {"manifest": "s3://datasets/urls.csv", "shard_size": 1000, "content": "image", "resize": 256},
        "download without duplicates, thumbnails and a test set": {
            "manifest": "s3://datasets/urls.csv",
            "dedupe": "content",
            "exclude": ["s3://datasets/cats/test/"],
            "min_size": 64,
        },
        "download from a manifest in Windows-1250": {"manifest": "s3://datasets/urls.csv", "encoding": "cp1250"},
    },
)
