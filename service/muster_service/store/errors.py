"""The errors with which the store refuses an operation."""

from muster.errors import MusterError


class Absent(MusterError):
    pass


class NoSuchJob(Absent):
    def __init__(self, job_id: str) -> None:
        super().__init__(f"There is no job {job_id!r:.80}")
        self.job_id = job_id


class WrongState(MusterError):
    pass


class QueueFull(MusterError):
    pass
