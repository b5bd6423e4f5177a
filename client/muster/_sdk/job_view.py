"""A job as last seen, which is what the handles of both clients have in common."""

from datetime import datetime
from typing import Any, Generic, TypeVar, cast

from muster.errors import JobCancelled, JobFailed, MusterError
from muster.wire.base import Result
from muster.wire.jobs import JobError, JobInfo, Progress, RankInfo, Resources, State
from muster.wire.kinds import KINDS

R = TypeVar("R", bound=Result)


class JobView(Generic[R]):
    """A job as last seen. `refresh` and `wait` update its attributes, and `info` has every field."""

    info: JobInfo

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} {self.kind} {self.state}>"

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def uri(self) -> str:
        """The URI that names this job's dataset in another job's params."""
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
    def parent(self) -> str | None:
        """The id of the sweep that made it."""
        return self.info.parent

    @property
    def state(self) -> State:
        return self.info.state

    @property
    def attempt(self) -> int:
        return self.info.attempt

    @property
    def preemptions(self) -> int:
        return self.info.preemptions

    @property
    def pinned(self) -> bool:
        return self.info.pinned

    @property
    def shared_with(self) -> list[str]:
        return self.info.shared_with

    @property
    def stored_bytes(self) -> int:
        return self.info.stored_bytes

    @property
    def expires_at(self) -> datetime | None:
        return self.info.expires_at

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
    def dashboard_url(self) -> str | None:
        return self.info.dashboard_url

    @property
    def error(self) -> JobError | None:
        return self.info.error

    @property
    def result(self) -> R:
        """The typed result. A job that failed its own check has one too."""
        if self.info.result is None:
            self._raise_if_unsuccessful()
            raise MusterError(f"Job {self.id} is {self.state} and has no result yet; call wait() first")
        if self.kind not in KINDS or self.info.result.get("format_version", 1) > 1:
            raise MusterError(f"This client is too old for job {self.id}'s result; upgrade it, or read info.result")
        return cast(R, KINDS[self.kind].result.model_validate(self.info.result))

    def _detached(self) -> "JobView[R]":
        view: JobView[R] = JobView()
        view.info = self.info
        return view

    def _raise_if_unsuccessful(self) -> None:
        if self.state is State.CANCELLED:
            raise JobCancelled(self)
        if self.state is State.FAILED:
            raise JobFailed(self)
