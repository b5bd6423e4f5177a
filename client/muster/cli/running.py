"""Submits a command's jobs, and sees them to their end."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from typer import BadParameter, Exit

import muster
from muster import Job
from muster.cli import display, pipeline
from muster.cli.options import Manner
from muster.wire.jobs import State

_INTERRUPTED = 130
_SMALL_ARTIFACTS = ("logs.txt", "report.html", "result.json")


def run_jobs(requests: Sequence[dict[str, Any]], manner: Manner, idempotency_key: str | None = None) -> None:
    if manner.local or len(requests) > 1:
        pipeline.check(requests)  # before a service starts, or the first of several jobs
    follow(lambda client: pipeline.submit(client, requests, idempotency_key), manner)


def follow(start: Callable[[muster.Client], Iterator[Job[Any]]], manner: Manner) -> None:
    if manner.detach and (manner.local or manner.save):
        raise BadParameter("--detach does not wait, so it goes with neither --local nor --save")
    if manner.save:
        manner.save.mkdir(parents=True, exist_ok=True)  # so that a mistake shows before the work
    jobs: list[Job[Any]] = []
    try:
        with _connected(manner) as client:
            for job in start(client):
                jobs.append(job)  # one by one, should Ctrl-C come
            for job in jobs:
                _see_through(job, manner, among_others=len(jobs) > 1)
    except KeyboardInterrupt:
        print(f"\n{_fate(jobs, manner)}", file=sys.stderr)
        raise Exit(_INTERRUPTED) from None
    if manner.as_json:
        display.print_json([job.info for job in jobs] if len(jobs) > 1 else jobs[0].info)
    if any(job.state in (State.FAILED, State.CANCELLED) for job in jobs):
        raise Exit(1)


@contextmanager
def _connected(manner: Manner) -> Iterator[muster.Client]:
    if manner.local:
        print("Starting a service for this command alone...", file=sys.stderr)
    with muster.local() if manner.local else muster.Client() as client:
        yield client


def _see_through(job: Job[Any], manner: Manner, *, among_others: bool) -> None:
    if manner.detach:
        if not manner.as_json:
            print(job.id)
        return
    for line in job.follow_logs() if job.kind == "run" else ():
        print(line, file=sys.stderr if manner.as_json else sys.stdout, flush=True)
    with suppress(muster.JobFailed):  # shown below, with the rest of the job
        job.wait(progress=job.kind != "run")
    if not manner.as_json:
        display.print_job(job.info, None if manner.local else job.page_url)
        print(end="\n" * among_others, flush=True)
    if manner.local or manner.save:
        _save(job, (manner.save or Path()) / (job.id if among_others or not manner.save else ""))


def _save(job: Job[Any], folder: Path) -> None:
    has_a_copy = job.state == State.SUCCEEDED and job.params.get("output")
    if saved := job.save_artifacts(folder, where=lambda each: not has_a_copy or each.name in _SMALL_ARTIFACTS):
        print(f"Saved {len(saved):,} files; see {folder / 'report.html'}", file=sys.stderr)


def _fate(jobs: Sequence[Job[Any]], manner: Manner) -> str:
    if manner.local:
        return "Interrupted. The service has stopped, and whatever was not saved is gone."
    if not jobs:
        return "Interrupted before the service confirmed a job. `muster jobs` shows whether one arrived."
    if not (unended := [job.id for job in jobs if not job.state.ended]):
        return f"Interrupted after the end. For the artifacts: muster get {jobs[-1].id}"
    fate = f"Job {unended[0]} goes on" if len(unended) == 1 else f"{len(unended)} jobs go on"
    return f"{fate}.\n  To watch: muster show {unended[0]}\n  To stop:  muster cancel {' '.join(unended)}"
