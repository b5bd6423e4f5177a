"""Files that a client sends for its jobs to read."""

from datetime import datetime
from typing import Annotated

from pydantic import AfterValidator, Field

from muster.wire import limits
from muster.wire.base import Line, Page, Reply, Request

SHA256_PATTERN = r"^[0-9a-f]{64}$"


def _is_file_name(name: str) -> str:
    if "/" in name or not name.strip(".") or len(name.encode()) > 255:
        raise ValueError("must be a file's name of up to 255 bytes, without a folder")
    return name


def _is_within_limit(size: int) -> int:
    if size > limits.UPLOAD_BYTES:
        raise ValueError(f"an upload is limited to {limits.UPLOAD_BYTES >> 30} GiB; put the data on S3 or the cluster")
    return size


class UploadRequest(Request):
    name: Annotated[Line, AfterValidator(_is_file_name)]
    """What jobs call the file; its ending may tell its format."""
    size: Annotated[int, Field(ge=0), AfterValidator(_is_within_limit)]
    sha256: str = Field(pattern=SHA256_PATTERN)

    @property
    def uri(self) -> str:
        return f"upload://{self.sha256}/{self.name}"


class Part(Reply):
    start: int
    size: int
    url: str
    """PUT those bytes here. One that starts with `/` is the API's and needs the token; any other is presigned."""


class UploadInfo(Reply):
    uri: str
    owner: str
    size: int
    sha256: str
    complete: bool
    used_at: datetime
    """When it was last sent, or named by a job."""


class UploadStatus(UploadInfo):
    parts: list[Part]
    """Some of the parts that are missing. Send them, and POST again until `complete`."""


class UploadPage(Page):
    uploads: list[UploadInfo]
