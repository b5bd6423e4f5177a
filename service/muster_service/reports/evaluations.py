"""Finds stored evaluations, and compares them off the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import sqlalchemy as sa

from muster.wire import limits
from muster.wire.comparisons import Comparison
from muster.wire.jobs import JobInfo, State
from muster.wire.kinds.evaluate import EvaluateResult
from muster.wire.requests import refusal
from muster.wire.samples import PREDICTIONS
from muster.wire.specs import TaskSpec
from muster.wire.tasks import find_task
from muster_service.store import records
from muster_service.store.errors import NoSuchJob, WrongState
from muster_workers.base.failures import BadInput
from muster_workers.storage import Storage, Stored

if TYPE_CHECKING:  # NumPy, SciPy and pyarrow are slow to import.
    from muster_service.reports import comparison

_one_at_a_time = ThreadPoolExecutor(1, "compare")  # each comparison holds two jobs' predictions in memory


class StoredEvaluation(NamedTuple):
    job: JobInfo
    predictions: Stored
    best_of: int = 1
    """The number of jobs among which a sweep has chosen it."""

    def load(self, storage: Storage) -> "comparison.Job":
        from muster_service.reports import comparison

        content, result = b"".join(storage.verified_stream(self.predictions)), self.job.result
        return comparison.Job(
            self.job.id, EvaluateResult.model_validate(result), content, self.job.params.get("task_args", {})
        )


def find(connection: sa.Connection, job_id: str) -> StoredEvaluation:
    """Return an evaluation that has a result. A sweep stands for its best job."""
    job = records.get(connection, job_id)
    if job.kind not in ("evaluate", "sweep"):
        raise refusal("id", f"job {job_id} is a {job.kind} job, and only evaluations can be compared")
    if job.result is None or (job.kind == "sweep" and job.state != State.SUCCEEDED):
        raise WrongState(f"Job {job_id} is {job.state}; only one that has succeeded can be compared")
    if job.kind == "sweep":
        if not job.result["better"]:
            raise refusal("id", f"the sweep {job_id} has no `metric` that ranks its jobs, so none is the best")
        return find(connection, job.result["best"]["job"])._replace(best_of=len(job.result["rows"]))
    if job.result["samples"] > limits.COMPARED_SAMPLES:
        raise refusal("id", f"job {job_id} has more than the limit of {limits.COMPARED_SAMPLES:,} samples")
    if (stored := records.artifact(connection, job_id, PREDICTIONS)) is None:
        raise NoSuchJob(job_id)
    return StoredEvaluation(job, stored)


def task_of(a: StoredEvaluation, b: StoredEvaluation) -> TaskSpec:
    if len(tasks := {each.job.params["task"] for each in (a, b)}) > 1:
        raise refusal("other", f"the jobs have different tasks: {' and '.join(sorted(tasks))}")
    if (task := find_task(name := tasks.pop())) is None:
        raise refusal("id", f"the jobs' task {name} is not installed in this service any more")
    return task


async def compare(storage: Storage, a: StoredEvaluation, b: StoredEvaluation, most_flips: int) -> Comparison:
    def work() -> Comparison:
        from muster_service.reports import comparison

        try:
            return comparison.compare(task_of(a, b), a.load(storage), b.load(storage), most_flips)
        except BadInput as error:
            raise refusal("other", str(error)) from None

    found = await asyncio.wrap_future(_one_at_a_time.submit(work))
    found.warnings += [
        f"{name} is the best of a sweep's {each.best_of:,} jobs on these very samples, so it looks a little too good"
        for name, each in {"A": a, "B": b}.items()
        if each.best_of > 1
    ]
    return found


async def p_value(storage: Storage, a: StoredEvaluation, b: StoredEvaluation, metric: str) -> float | None:
    """Return that of one metric's difference, or None if the two jobs' values cannot be paired."""

    def work() -> float | None:
        from muster_service.reports import comparison

        try:
            return comparison.p_value(task_of(a, b), a.load(storage), b.load(storage), metric)
        except BadInput:
            return None

    return await asyncio.wrap_future(_one_at_a_time.submit(work))
