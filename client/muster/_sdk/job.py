"""A handle on one job."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack
from urllib.parse import quote

from muster._sdk import notebook
from muster._sdk.feeds import Events, LogLines, LongPolls
from muster._sdk.job_file import JobFile
from muster._sdk.job_view import JobView, R
from muster._sdk.options import JobChangeOptions, ResourceOptions
from muster._sdk.progress import progress_bar
from muster._sdk.saving import unsaved
from muster._sdk.transport import Transport
from muster.errors import FolderConflict, MusterError
from muster.wire.base import suggestion
from muster.wire.jobs import Artifact, ArtifactPage, Checkpoint, CheckpointList, JobInfo, RetriedJob
from muster.wire.kinds.predict import SHARD_NAME
from muster.wire.redaction import redact
from muster.wire.samples import PREDICTIONS, SamplePage, ScoredSample

if TYPE_CHECKING:
    import pyarrow

_SAMPLES_IN_A_PAGE = 1000


def job_path(job_id: str) -> str:
    if not job_id.strip("."):
        raise MusterError(f"{job_id!r} is not a job's id")
    return f"/v1/jobs/{quote(job_id, safe='')}"


class Job(JobView[R]):
    def __init__(self, transport: Transport, info: JobInfo) -> None:
        self._transport = transport
        self._path = job_path(info.id)
        self.info = info
        self.dependents: list[Job[Any]] = []
        """The other jobs that `retry(dependents=True)` made when it gave this one."""

    def _repr_html_(self) -> str:
        report = None
        with suppress(MusterError):  # the service may be gone by now, as after a `local` block
            if self.state.ended:
                report = self._transport.call("GET", f"{self._path}/artifacts/report.html", retry_s=0, timeout=15).text
        return notebook.view(self.info, self.page_url, report)

    @property
    def page_url(self) -> str:
        """The URL of this job on the service's jobs page."""
        return redact(self._transport.url) + self._path.removeprefix("/v1")

    def refresh(self) -> Self:
        return self._update("GET", self._path)

    def wait(self, timeout: float | None = None, *, progress: bool = False) -> Self:
        """Return the job once it has succeeded. Raises `JobFailed`, or `WaitTimeout` after `timeout` seconds."""
        with progress_bar(enabled=progress) as show:
            show(self.info)
            for info in self._transport.follow((Events if progress else LongPolls)(self._path, self.info, timeout)):
                self.info = info
                show(info)
        self._raise_if_unsuccessful()
        return self

    def events(self) -> Iterator[JobInfo]:
        """Yield the job as it stands, and then at each change of its state or progress, until it has ended."""
        if self.state.ended:
            yield self.info
        for info in self._transport.follow(Events(self._path, self.info, None)):
            self.info = info
            yield info

    def cancel(self) -> Self:
        """Stop the job. Safe to repeat; a job that has ended stays as it is."""
        return self._update("POST", f"{self._path}/cancel")

    def retry(self, *, dependents: bool = False, **resources: Unpack[ResourceOptions]) -> "Job[R]":
        """Start a new job that reuses this ended one's finished work, perhaps with other `workers`.

        With `dependents`, the jobs that ended while they waited for this one are retried too, at their own sizes.
        """
        reply = self._transport.call(
            "POST",
            f"{self._path}/retry",
            json={"resources": resources or None} | ({"dependents": True} if dependents else {}),
            headers={"Idempotency-Key": str(uuid.uuid4())},
        )
        job: Job[R] = Job(self._transport, JobInfo.model_validate_json(reply.content))
        others = RetriedJob.model_validate_json(reply.content).dependents
        job.dependents = [Job(self._transport, info) for info in others]
        return job

    def update(self, **changes: Unpack[JobChangeOptions]) -> Self:
        """Replace the job's `name`, `labels`, `pinned` or `shared_with`."""
        return self._update("PATCH", self._path, json=changes)

    def pin(self) -> Self:
        """Keep the job from retention, and from deleting by filters."""
        return self.update(pinned=True)

    def unpin(self) -> Self:
        return self.update(pinned=False)

    def share(self, *owners: str) -> Self:
        """Let these owners too read the job and use its outputs. `"*"` stands for all."""
        return self.update(shared_with=[*self.refresh().shared_with, *owners])

    def unshare(self, *owners: str) -> Self:
        """Take the job from these owners, or without any from all."""
        readers = self.refresh().shared_with
        if owners and "*" in readers and "*" not in owners:
            raise MusterError(f"Job {self.id} is shared with everybody; unshare it from all, and then name its readers")
        if unknown := set(owners) - set(readers):
            raise MusterError(f"Job {self.id} is not shared with {min(unknown)!r}{suggestion(min(unknown), readers)}")
        return self.update(shared_with=[each for each in readers if owners and each not in owners])

    def delete(self, *, dry_run: bool = False) -> None:
        """Remove this ended job with its logs and artifacts. A dry run only raises if that would be refused."""
        if dry_run:
            self._transport.call("GET", "/v1/usage")  # An older service refuses this, and would not know `dry_run`.
        self._transport.call("DELETE", self._path, params={"dry_run": True} if dry_run else None)

    def logs(self, *, rank: int | None = None) -> str:
        """Return what the ranks have printed so far. Each line starts with its rank."""
        query = {} if rank is None else {"rank": rank}
        return self._transport.call("GET", f"{self._path}/logs", params=query).text

    def follow_logs(self, *, rank: int | None = None) -> Iterator[str]:
        """Yield log lines as they come, until the job ends."""
        return self._transport.follow(LogLines(self._path, rank))

    def artifacts(self) -> list[Artifact]:
        pages = self._transport.pages(f"{self._path}/artifacts", ArtifactPage)
        return [artifact for page in pages for artifact in page.artifacts]

    def read_artifact(self, name: str) -> bytes:
        """Return an artifact's bytes, once its SHA-256 has been checked."""
        return self._file("artifacts", name).read()

    def read_table(self, name: str) -> "pyarrow.Table":
        """Read a Parquet artifact. This needs pyarrow."""
        try:
            import pyarrow.parquet
        except ImportError:
            raise MusterError("Reading a table needs pyarrow: pip install pyarrow") from None
        if not name.endswith(".parquet"):
            raise MusterError(f"{name!r} is not a Parquet file; use read_artifact")
        return pyarrow.parquet.ParquetFile(pyarrow.BufferReader(self.read_artifact(name))).read()

    def predictions(self) -> "pyarrow.Table":
        """Read all predictions of `evaluate` or `predict`, with a row for each sample in the data's order."""
        if self.kind not in ("evaluate", "predict"):
            raise MusterError(
                f"Only `evaluate` and `predict` have predictions, and job {self.id} is of kind {self.kind}"
            )
        self.result  # noqa: B018 (it says why if there are none yet)
        if self.kind == "evaluate":
            return self.read_table(PREDICTIONS)
        names = sorted(each.name for each in self.artifacts() if SHARD_NAME.fullmatch(each.name))
        shards = list(map(self.read_table, names))
        import pyarrow  # `read_table` has said if it is missing.

        return pyarrow.concat_tables(shards)

    def samples(
        self, *, wrong: bool = False, search: str | None = None, task: str | None = None, limit: int | None = 100
    ) -> list[ScoredSample]:
        """List the first `limit` samples of an ended evaluation that match, or all for None, in the data's order.

        `search` is a text to find in any column, in any case. `task` is a benchmark's name, in a job of several.
        """
        size = min(limit or _SAMPLES_IN_A_PAGE, _SAMPLES_IN_A_PAGE)
        query = {"wrong": wrong, "q": search or "", "task": task or "", "limit": size}
        pages = self._transport.pages(f"{self._path}/samples", SamplePage, **query)
        return list(islice((sample for page in pages for sample in page.samples), limit))

    def save_artifacts(
        self, folder: str | os.PathLike[str], *, where: Callable[[Artifact], bool] | None = None
    ) -> list[Path]:
        """Save the artifacts under `folder`. A file appears only once its SHA-256 has been checked.

        Raises `FolderConflict`, before anything is written, rather than replace another file or mix two datasets.
        """
        root, artifacts = Path(folder), self.artifacts()
        wanted = list(filter(where, artifacts))
        for artifact in unsaved(self.info, root, wanted, artifacts):
            self._file("artifacts", artifact.name).save(root / artifact.name)
        return [root / artifact.name for artifact in wanted]

    def checkpoints(self) -> list[Checkpoint]:
        """List the latest checkpoint of each name that a `run` job has saved."""
        return CheckpointList.model_validate_json(
            self._transport.call("GET", f"{self._path}/checkpoints").content
        ).checkpoints

    def read_checkpoint(self, name: str = "checkpoint") -> bytes:
        """Return the bytes that `torch.save` wrote."""
        return self._file("checkpoints", name).read()

    def save_checkpoint(self, name: str, file: str | os.PathLike[str]) -> Path:
        """Save a checkpoint as a new file, for `torch.load`. Raises `FolderConflict` rather than replace one."""
        if os.path.lexists(file):
            raise FolderConflict(f"{file} exists, so nothing was saved there", "Choose another name or folder")
        return self._file("checkpoints", name).save(Path(file))

    def _file(self, listing: str, name: str) -> JobFile:
        return JobFile(self._transport, f"{self._path}/{listing}/{quote(name, safe='')}", f"{name} of job {self.id}")

    def _update(self, method: str, path: str, **options: Any) -> Self:
        self.info = JobInfo.model_validate_json(self._transport.call(method, path, **options).content)
        return self
