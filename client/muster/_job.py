"""A handle on one job."""

import hashlib
import os
import time
import uuid
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, cast
from urllib.parse import quote

from muster._progress import progress_bar
from muster._transport import Transport
from muster.errors import CorruptArtifact, JobCancelled, JobFailed, MusterError, WaitTimeout
from muster.wire.base import Result
from muster.wire.jobs import Artifact, ArtifactPage, JobError, JobInfo, Progress, RankInfo, Resources, State
from muster.wire.kinds import KINDS
from muster.wire.limits import PIECE_BYTES

R = TypeVar("R", bound=Result)

_LONGEST_POLL_S = 50
_PROGRESS_POLL_S = 0.25


def job_path(job_id: str) -> str:
    if not job_id.strip("."):
        raise MusterError(f"{job_id!r} is not a job's id")
    return f"/v1/jobs/{quote(job_id, safe='')}"


class Job(Generic[R]):
    """Its attributes show the job as last seen; `refresh` and `wait` update them. `info` has every field."""

    def __init__(self, transport: Transport, info: JobInfo) -> None:
        self._transport = transport
        self._path = job_path(info.id)
        self.info = info

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.kind} {self.state}>"

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def uri(self) -> str:
        """Names this job's dataset in another job's params."""
        return f"job://{self.id}"

    @property
    def owner(self) -> str:
        return self.info.owner

    @property
    def kind(self) -> str:
        return self.info.kind

    @property
    def name(self) -> str | None:
        return self.info.name

    @property
    def params(self) -> dict[str, Any]:
        return self.info.params

    @property
    def labels(self) -> dict[str, str]:
        return self.info.labels

    @property
    def resources(self) -> Resources:
        return self.info.resources

    @property
    def state(self) -> State:
        return self.info.state

    @property
    def attempt(self) -> int:
        return self.info.attempt

    @property
    def waiting_reason(self) -> str | None:
        return self.info.waiting_reason

    @property
    def progress(self) -> Progress:
        return self.info.progress

    @property
    def ranks(self) -> list[RankInfo]:
        return self.info.ranks

    @property
    def created_at(self) -> datetime:
        return self.info.created_at

    @property
    def started_at(self) -> datetime | None:
        return self.info.started_at

    @property
    def finished_at(self) -> datetime | None:
        return self.info.finished_at

    @property
    def error(self) -> JobError | None:
        return self.info.error

    @property
    def result(self) -> R:
        """The typed result. A job that failed on its own findings has one too."""
        if self.info.result is None:
            self._raise_if_unsuccessful()
            raise MusterError(f"Job {self.id} is {self.state} and has no result yet; call wait() first")
        if self.kind not in KINDS:
            raise MusterError(f"This client does not know {self.kind} jobs; upgrade it, or read info.result")
        return cast(R, KINDS[self.kind].result.model_validate(self.info.result))

    def refresh(self) -> Self:
        return self._update("GET", self._path)

    def wait(self, timeout: float | None = None, *, progress: bool = False) -> Self:
        """Return the job once it has succeeded. Raises `JobFailed`, or `WaitTimeout` after `timeout` seconds."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        poll_s = _PROGRESS_POLL_S if progress else _LONGEST_POLL_S
        with progress_bar(enabled=progress) as show:
            while not self.state.ended:
                show(self.info)
                left = max(deadline - time.monotonic(), 0)
                self._update("GET", self._path, params={"wait": round(min(poll_s, left), 3)})
                if left == 0 and not self.state.ended:
                    raise WaitTimeout(f"Job {self.id} is still {self.state} after {timeout:g} s")
        self._raise_if_unsuccessful()
        return self

    def cancel(self) -> Self:
        """Stop the job. Safe to repeat; a job that has ended stays as it is."""
        return self._update("POST", f"{self._path}/cancel")

    def retry(self, **resources: Any) -> "Job[R]":
        """Start a new job that reuses this ended one's finished work, perhaps with other `workers`."""
        reply = self._transport.call(
            "POST",
            f"{self._path}/retry",
            json={"resources": resources or None},
            headers={"Idempotency-Key": str(uuid.uuid4())},
        )
        return Job(self._transport, JobInfo.model_validate_json(reply.content))

    def delete(self) -> None:
        """Remove this ended job with its logs and artifacts."""
        self._transport.call("DELETE", self._path)

    def logs(self, *, rank: int | None = None) -> str:
        """What the ranks have printed so far; each line starts with its rank."""
        query = {} if rank is None else {"rank": rank}
        return self._transport.call("GET", f"{self._path}/logs", params=query).text

    def follow_logs(self, *, rank: int | None = None) -> Iterator[str]:
        """Yield log lines as they come, until the job ends."""
        query = {"follow": True} if rank is None else {"follow": True, "rank": rank}
        with self._transport.stream(f"{self._path}/logs", params=query, timeout=None) as reply:
            yield from reply.iter_lines()

    def artifacts(self) -> list[Artifact]:
        pages = self._transport.pages(f"{self._path}/artifacts", ArtifactPage)
        return [artifact for page in pages for artifact in page.artifacts]

    def read_artifact(self, name: str) -> bytes:
        return b"".join(self._pieces(name))

    def save_artifacts(
        self, folder: str | os.PathLike[str], *, where: Callable[[Artifact], bool] | None = None
    ) -> list[Path]:
        """Save the artifacts under `folder`. A file appears only once its SHA-256 has been checked."""
        return [self._save(artifact, Path(folder)) for artifact in filter(where, self.artifacts())]

    def _save(self, artifact: Artifact, folder: Path) -> Path:
        target = folder / artifact.name
        if Path(artifact.name).is_absolute() or ".." in Path(artifact.name).parts:
            raise CorruptArtifact(f"The artifact name {artifact.name!r} leads out of {folder}")
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.partial")
        digest = hashlib.sha256()
        try:
            with partial.open("wb") as file:
                for chunk in self._pieces(artifact.name):
                    digest.update(chunk)
                    file.write(chunk)
            if digest.hexdigest() != artifact.sha256:
                raise CorruptArtifact(f"{artifact.name} of job {self.id} does not match its recorded SHA-256")
            return partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def _pieces(self, name: str) -> Iterator[bytes]:
        """By ranges, so that a broken connection costs one of them, and a folder store needs no second port."""
        path, start, step = f"{self._path}/artifacts/{quote(name, safe='')}", 0, PIECE_BYTES
        while True:
            reply = self._transport.call("GET", path, headers={"Range": f"bytes={start}-{start + step - 1}"})
            yield reply.content
            start += len(reply.content)
            if reply.status_code != 206 or start >= int(reply.headers["Content-Range"].rpartition("/")[2]):
                return
            if reply.history:  # S3 serves it, and takes a while to start each range
                step = 16 * PIECE_BYTES

    def _update(self, method: str, path: str, **options: Any) -> Self:
        self.info = JobInfo.model_validate_json(self._transport.call(method, path, **options).content)
        return self

    def _raise_if_unsuccessful(self) -> None:
        if self.state is State.CANCELLED:
            raise JobCancelled(self)
        if self.state is State.FAILED:
            raise JobFailed(self)
