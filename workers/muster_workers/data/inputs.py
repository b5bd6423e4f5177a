"""Turns the URIs in a job's params into bytes or local files."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from muster.wire.base import suggestion
from muster.wire.uris import job_reference, scheme_of
from muster_workers.assignment import Artifacts, Assignment
from muster_workers.failures import BadInput
from muster_workers.meter import Meter
from muster_workers.storage import Missing, Storage, open_storage
from muster_workers.storage.base import CHUNK_BYTES

if TYPE_CHECKING:
    from muster_workers.net.fetcher import Fetcher


class Inputs:
    """What it fetches is kept on the node until `cleanup` closes."""

    def __init__(self, assignment: Assignment, meter: Meter, cleanup: ExitStack) -> None:
        self._assignment = assignment
        self._meter = meter
        self._cleanup = cleanup
        self._fetched: dict[str, Path] = {}

    @cached_property
    def fetcher(self) -> "Fetcher":
        # aiohttp is slow to import, and many jobs fetch nothing.
        from muster_workers.net.fetcher import Fetcher
        from muster_workers.net.guard import AddressGuard

        fetcher = Fetcher(AddressGuard(self._assignment.allow_networks), self._meter.beat)
        self._cleanup.callback(fetcher.close)
        return fetcher

    def scratch_folder(self) -> Path:
        return Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="muster-")))

    def artifacts_of(self, job_id: str) -> Artifacts:
        if job_id not in self._assignment.sources:
            raise BadInput(f"Job {job_id} is not an input of this job, or has been deleted")
        return self._assignment.sources[job_id]

    def file(self, uri: str) -> Path:
        path = self.file_or_folder(uri)
        if not path.is_file():
            raise BadInput(f"{uri} is not a file")
        return path

    def file_or_folder(self, uri: str) -> Path:
        """The URI's content on this node, under its own file name."""
        if path := local_path(uri):
            try:
                path.stat()
            except OSError as error:
                raise _unreadable(path, error) from None
            return path
        if uri not in self._fetched:
            name = PurePosixPath(unquote(urlsplit(uri).path)).name.strip(".\0")[-200:]
            copy = self.scratch_folder() / (name or "input")
            with copy.open("wb") as file:
                file.writelines(self.stream(uri))
            self._fetched[uri] = copy
        return self._fetched[uri]

    def stream(self, uri: str, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        """The URI's bytes, in pieces. A range may be asked only of `s3://` and `job://`."""
        if path := local_path(uri):
            chunks = _file_chunks(path)
        elif scheme_of(uri) in ("http", "https"):
            chunks = self._http_chunks(uri)
        else:
            chunks = self._stored_chunks(uri, start, stop)
        for chunk in chunks:
            self._meter.beat()
            yield chunk

    def _http_chunks(self, url: str) -> Iterator[bytes]:
        for body in self.fetcher.fetch_all([url], timeout_s=None):
            if isinstance(body, Exception):
                raise BadInput(f"Cannot fetch {shown(url)}: {body}")
            while chunk := body.file.read(CHUNK_BYTES):
                yield chunk

    def _stored_chunks(self, uri: str, start: int, stop: int | None) -> Iterator[bytes]:
        storage, key = self._locate(uri)
        try:
            yield from storage.stream(key, start, stop)
        except Missing:
            if job_reference(uri):
                raise  # the store has lost what a job published, which is no fault of the user's
            raise BadInput(f"There is no object at {uri}") from None

    def _locate(self, uri: str) -> tuple[Storage, str]:
        if reference := job_reference(uri):
            job_id, name = reference
            artifacts = self.artifacts_of(job_id)
            if name not in artifacts:
                raise BadInput(f"{uri} names none of that job's artifacts{suggestion(name, artifacts)}")
            return open_storage(self._assignment.store), artifacts[name].key
        bucket, _, key = uri.partition("://")[2].partition("/")
        if scheme_of(uri) != "s3" or not key:
            raise BadInput(f"{shown(uri)} does not name a file")
        return open_storage(f"s3://{bucket}"), key


def local_path(uri: str) -> Path | None:
    match scheme_of(uri):
        case "":
            return Path(uri)
        case "file":
            return Path(unquote(urlsplit(uri).path))
    return None


def shown(uri: str) -> str:
    """The URI for a message: without a password or a signature."""
    if scheme_of(uri) not in ("http", "https"):
        return uri
    scheme, _, rest = uri.partition("?")[0].partition("://")
    authority, slash, path = rest.partition("/")
    return f"{scheme}://{authority.rpartition('@')[2]}{slash}{path}"


def _file_chunks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> BadInput:
    return BadInput(f"Cannot read {path} on the cluster: {error.strerror}")
