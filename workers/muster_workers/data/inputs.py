"""Turns the URIs that a job names into bytes or local files. All of them pass here, and are confined here."""

import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from muster.wire import limits
from muster.wire.base import suggestion
from muster.wire.redaction import redact_uri
from muster.wire.uris import UploadReference, job_reference, local_path, scheme_of, upload_reference
from muster_workers.assignment import Artifacts, Assignment
from muster_workers.data.archives import inner_path, unzip
from muster_workers.failures import BadInput
from muster_workers.meter import Meter
from muster_workers.storage import Missing, open_storage
from muster_workers.storage.base import CHUNK_BYTES
from muster_workers.storage.uploads import Pieces

if TYPE_CHECKING:
    from muster_workers.net.fetcher import Fetcher


class Inputs:
    """What it fetches is kept on the node until `cleanup` closes."""

    def __init__(self, assignment: Assignment, meter: Meter, cleanup: ExitStack) -> None:
        self._assignment = assignment
        self._meter = meter
        self._cleanup = cleanup
        self._fetched: dict[str, Path] = {}
        self._unzipped: dict[Path, Path] = {}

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

    def check(self, uri: str) -> None:
        """Raises `OutOfBounds` unless the job may use the URI."""
        if self._assignment.confinement:
            self._assignment.confinement.check(uri)

    def file(self, uri: str) -> Path:
        path = self._on_node(uri)
        if not stat.S_ISREG(_mode(path, uri)):  # a pipe or a device might never end
            raise BadInput(f"{redact_uri(uri)} is not a file")
        return path

    def file_or_folder(self, uri: str) -> Path:
        """The URI's content on this node, under its own file name."""
        path = self._on_node(uri)
        if not stat.S_ISDIR(_mode(path, uri)):
            return self.file(uri)
        if self._assignment.confinement and local_path(uri):
            self._assignment.confinement.check_tree(path)
        return path

    def unzipped(self, archive: Path, name: str) -> Path:
        if archive not in self._unzipped:
            folder = self.scratch_folder() / archive.name.removesuffix(".zip")
            folder.mkdir(exist_ok=True)
            unzip(archive, name, folder, self._meter.beat)
            self._unzipped[archive] = folder
        return self._unzipped[archive]

    def stream(self, uri: str, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        """The URI's bytes, in pieces. A range may be asked only of `s3://` and `job://`."""
        match scheme_of(uri):
            case "http" | "https":
                chunks = self._http_chunks(uri)
            case "job":
                chunks = self._artifact_chunks(uri, start, stop)
            case "s3":
                chunks = self._s3_chunks(uri, start, stop)
            case "" | "file" | "upload":
                chunks = _file_chunks(self.file(uri), uri)
            case scheme:
                raise BadInput(f"Cannot read {redact_uri(uri)}: Muster knows no {scheme}:// URIs")
        return self._metered(chunks)

    def _metered(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._meter.beat()
            yield chunk

    def _on_node(self, uri: str) -> Path:
        if path := local_path(uri):
            self.check(uri)
            return path
        if scheme_of(uri) == "upload":
            return self._uploaded(uri, upload_reference(uri))
        return self._copy(uri, PurePosixPath(unquote(urlsplit(uri).path)).name, self.stream(uri))

    def _copy(self, key: str, name: str, chunks: Iterable[bytes]) -> Path:
        if key not in self._fetched:
            short = name.replace("\0", "").encode(errors="replace")[-255:].decode(errors="ignore")
            copy = self.scratch_folder() / (short.strip(".") or "input")
            with copy.open("wb") as file:
                file.writelines(chunks)
            self._fetched[key] = copy
        return self._fetched[key]

    def _uploaded(self, uri: str, upload: UploadReference | None) -> Path:
        if upload is None or (member := inner_path(upload.member or "")) is None:
            raise BadInput(f"{uri} names nothing inside an upload")
        pieces = Pieces(open_storage(self._assignment.store), self._assignment.owner, upload.sha256)
        file = self._copy(f"{upload.sha256}/{upload.name}", upload.name, self._metered(pieces.stream()))
        return file if upload.member is None else self.unzipped(file, upload.name) / member

    def _http_chunks(self, url: str) -> Iterator[bytes]:
        from muster_workers.net.fetcher import Terms

        for body in self.fetcher.fetch_all([url], Terms(most_bytes=limits.FETCHED_INPUT_BYTES)):
            if isinstance(body, Exception):
                raise BadInput(f"Cannot fetch {redact_uri(url)}: {body}")
            while chunk := body.file.read(CHUNK_BYTES):
                yield chunk

    def _artifact_chunks(self, uri: str, start: int, stop: int | None) -> Iterator[bytes]:
        job_id, name = job_reference(uri) or ("", "")
        artifacts, storage = self.artifacts_of(job_id), open_storage(self._assignment.store)
        if name not in artifacts:
            raise BadInput(f"{uri} names none of that job's artifacts{suggestion(name, artifacts)}")
        whole = start == 0 and stop is None
        return storage.verified_stream(artifacts[name]) if whole else storage.stream(artifacts[name].key, start, stop)

    def _s3_chunks(self, uri: str, start: int, stop: int | None) -> Iterator[bytes]:
        self.check(uri)
        bucket, _, key = uri.partition("://")[2].partition("/")
        if not key:
            raise BadInput(f"{uri} does not name a file")
        try:
            yield from open_storage(f"s3://{bucket}").stream(key, start, stop)
        except Missing:
            raise BadInput(f"There is no object at {uri}") from None


def _mode(path: Path, uri: str) -> int:
    try:
        return path.stat().st_mode
    except (OSError, ValueError) as error:
        raise _unreadable(uri, error) from None


def _file_chunks(path: Path, uri: str) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk
    except OSError as error:
        raise _unreadable(uri, error) from None


def _unreadable(uri: str, error: Exception) -> BadInput:
    return BadInput(f"Cannot read {uri} on the cluster: {getattr(error, 'strerror', error)}")
