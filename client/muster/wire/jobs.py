"""A job, as the service reports it."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from muster.wire.base import Page, Reply, added_field
from muster.wire.notify import Notification

DEFAULT_GRACE_S = 10

SHA256_HEADER = "Muster-SHA256"
"""On an artifact's reply or redirect, and of the whole artifact."""
VERSION_HEADER = "Muster-Version"
"""On a checkpoint's reply or redirect. It changes when the checkpoint is replaced."""


class State(StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self in (State.SUCCEEDED, State.FAILED, State.CANCELLED)


class ErrorCode(StrEnum):
    BAD_INPUT = "bad_input"
    USER_CODE = "user_code"
    OUT_OF_MEMORY = "out_of_memory"
    WORKER_LOST = "worker_lost"
    TIMEOUT = "timeout"
    STALLED = "stalled"
    DEPENDENCY_FAILED = "dependency_failed"
    TOO_MANY_FAILURES = "too_many_failures"
    CHECK_FAILED = "check_failed"
    STORAGE = "storage"
    UNAVAILABLE = "unavailable"
    INTERNAL = "internal"


class JobError(Reply):
    code: str
    """One of `ErrorCode`; plain text, so that an older client can read a newer code."""
    message: str
    rank: int | None = None
    traceback: str | None = None


class Resources(Reply, frozen=True):
    """The shape of a gang. With `min_workers`, it is that of an elastic job's largest gang."""

    workers: int
    cpus_per_worker: float
    gpus_per_worker: int
    memory_gb_per_worker: float | None = None
    accelerator_type: str | None = None
    min_workers: int | None = added_field(None)

    @property
    def fewest_workers(self) -> int:
        return self.min_workers or self.workers

    def __str__(self) -> str:
        if not self.workers:
            return "no gang"
        parts = [f"{self.cpus_per_worker:g} CPU"]
        if self.gpus_per_worker or self.accelerator_type:
            parts.append(" ".join(filter(None, [str(self.gpus_per_worker), self.accelerator_type, "GPU"])))
        if self.memory_gb_per_worker:
            parts.append(f"{self.memory_gb_per_worker:g} GB of memory")
        return f"{f'{self.min_workers} to ' if self.min_workers else ''}{self.workers} x ({', '.join(parts)})"


NO_GANG = Resources(workers=0, cpus_per_worker=0, gpus_per_worker=0)
"""The shape of a job that a controller runs."""


class Progress(Reply):
    done: int = 0
    total: int | None = None
    unit: str | None = None
    bytes: int | None = None
    """That this attempt has fetched."""
    per_s: float | None = None
    """Over the last ten seconds. The speeds and the time left are given only while the job runs."""
    bytes_per_s: float | None = None
    remaining_s: float | None = None


class RankInfo(Reply):
    rank: int
    node: str
    """Ray's id of the node."""
    pid: int
    """The process that does the rank's work, or that supervises a `run` job's program."""
    address: str
    gpu_ids: list[str] = []
    """The node's GPUs that this rank computes on."""


class JobInfo(Reply):
    id: str
    owner: str
    kind: str
    name: str | None
    params: dict[str, Any]
    """With the passwords and signatures of URLs hidden."""
    resources: Resources
    labels: dict[str, str]
    priority: int
    after: list[str]
    timeout_s: float | None
    stall_timeout_s: float
    max_attempts: int
    grace_s: float = DEFAULT_GRACE_S
    preemptible: bool = False
    retry_of: str | None
    parent: str | None = None
    """The sweep that made it."""
    state: State
    attempt: int
    preemptions: int = 0
    """How often a job of higher priority has sent it back to the queue."""
    waiting_reason: str | None
    progress: Progress
    ranks: list[RankInfo]
    gang: str | None = None
    """What the latest attempt's placement group is called in Ray. Its actors' names start the same."""
    dashboard_url: str | None = None
    """The page of its rank 0 in Ray's dashboard, which lasts as long as that Ray cluster."""
    result: dict[str, Any] | None
    error: JobError | None
    notification: Notification | None = None
    """Of a job with `notify`."""
    shared_with: list[str] = []
    """The other owners who may read it and name it in `job://`. `*` stands for all."""
    pinned: bool = False
    stored_bytes: int = 0
    """Of its artifacts and checkpoints."""
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None = None
    """From when retention may remove it."""


class RetriedJob(JobInfo):
    dependents: list[JobInfo] = []
    """The other jobs that the retry made, each after those that it waits for."""


class JobPage(Page):
    jobs: list[JobInfo]


class DeletedJob(Reply):
    id: str
    kind: str
    name: str | None
    stored_bytes: int


class Deletion(Page):
    """What deleting by filters did, or in a dry run would do."""

    deleted: list[DeletedJob]
    kept: dict[str, str]
    """The matching jobs that stay, each with the reason."""


class Artifact(Reply):
    name: str
    size: int
    sha256: str
    uri: str
    """Where the store keeps it. In another job's params, write `job://ID/NAME`."""


class ArtifactPage(Page):
    artifacts: list[Artifact]


class Checkpoint(Reply):
    name: str
    """As `save_checkpoint` got it. In another job's params, write `job://ID/checkpoints/NAME`."""
    size: int
    attempt: int
    """The attempt that saved it, or 0 if it comes from a job that this one retries."""
    uri: str
    """Where the store keeps it."""


class CheckpointList(Reply):
    checkpoints: list[Checkpoint]
