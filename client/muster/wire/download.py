"""`download`: fetch a list of URLs into WebDataset shards."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from muster.wire import limits
from muster.wire.base import Line, Params, Result
from muster.wire.uris import Uri


class DownloadParams(Params):
    manifest: Uri | None = None
    """A text file with a URL on each line, or a table with a column of them."""
    urls: list[Annotated[str, Field(max_length=limits.URL_CHARACTERS)]] | None = Field(
        None, min_length=1, max_length=limits.INLINE_URLS
    )
    shard_size: int = Field(1000, ge=1, le=1_000_000)
    """Rows in each shard."""
    url_column: Line | None = None
    max_failure_rate: float = Field(0.25, ge=0, le=1)
    """The job fails if a larger share of its rows does."""
    request_timeout_s: float = Field(300, gt=0, le=86_400)
    """For one whole request, body included."""

    def uris(self) -> dict[str, str]:
        return {"manifest": self.manifest} if self.manifest else {}

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.manifest is None) == (self.urls is None):
            raise ValueError("give either `manifest` or `urls`")
        return self


class DownloadResult(Result):
    rows: int
    succeeded: int
    failed: int
    bytes: int
    shards: int
    errors: dict[str, int]
    """Failed rows by error class."""
    dataset: str
    """The URI to give another job as its `data`."""
