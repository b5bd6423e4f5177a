"""Submits a command's jobs, and sees them to their end."""

import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from typer import BadParameter, Exit

import muster
from muster import Job
from muster._sdk.progress import progress_bar
from muster._sdk.saving import OF_EVERY_JOB, check_is_free
from muster.cli import display, pipeline
from muster.cli.options import INTERRUPTED, CommandOptions
from muster.wire.jobs import State


def run_jobs(requests: Sequence[dict[str, Any]], options: CommandOptions, idempotency_key: str | None = None) -> None:
    if options.local or len(requests) > 1:
        pipeline.check(requests, are_all=options.local)  # before a service starts, or the first of several jobs
    if options.local or not idempotency_key:  # a key may give jobs again whose artifacts are there already
        check_folders(requests, options)
    follow(lambda client: pipeline.submit(client, requests, idempotency_key), options)


def check_folders(requests: Sequence[dict[str, Any]], options: CommandOptions) -> None:
    """Refuse a `--save` that is bound to fail, before any job is submitted."""
    names = [request.get("name") for request in requests]
    for request, name in zip(requests, names, strict=True):
        if options.save and (folder := _folder_by_name(options.save, name, names)):
            params = request.get("params")
            has_output = isinstance(params, dict) and params.get("output")
            check_is_free(folder, dataset_of=None if has_output else str(request.get("kind")))


def follow(start: Callable[[muster.Client], Iterator[tuple[int, Job[Any]]]], options: CommandOptions) -> None:
    """Start the jobs and wait for them. `start` yields them as they run, each with its place in the output."""
    if options.detach and (options.local or options.save):
        raise BadParameter("--detach does not wait, so it goes with neither --local nor --save")
    if options.save or options.local:
        _check_is_writable(options.save or Path())
    jobs: dict[int, Job[Any]] = {}
    all_saved = True
    try:
        with _connected(options) as client:
            jobs.update(start(client))
            for job in () if options.detach else jobs.values():
                _wait_for(job, options, is_alone=len(jobs) == 1)
                if options.save or options.local:
                    all_saved &= _save(job, options, [each.name for each in jobs.values()])
    except KeyboardInterrupt:
        print(f"\nInterrupted. {_what_became_of([*jobs.values()], options)}", file=sys.stderr)
        raise Exit(INTERRUPTED) from None
    except (muster.MusterError, OSError):
        if jobs:
            print(_what_became_of([*jobs.values()], options), file=sys.stderr)
        raise
    in_order = [jobs[place].info for place in sorted(jobs)]
    if options.as_json:
        display.print_json(in_order if len(in_order) > 1 else in_order[0])
    elif options.detach:
        print(*(job.id for job in in_order), sep="\n")
    if not all_saved:
        raise Exit(2)
    if any(job.state in (State.FAILED, State.CANCELLED) for job in in_order):
        raise Exit(1)


@contextmanager
def _connected(options: CommandOptions) -> Iterator[muster.Client]:
    if options.local:
        print("Starting a service for this command alone...", file=sys.stderr)
    with muster.local() if options.local else muster.Client() as client:
        yield client


def _wait_for(job: Job[Any], options: CommandOptions, *, is_alone: bool) -> None:
    if job.kind == "run":
        _show_output(job, sys.stderr if options.as_json else sys.stdout)
    with suppress(muster.JobFailed):  # shown below, with the rest of the job
        job.wait(progress=job.kind != "run")
    if not options.as_json:
        display.print_job(job.info, None if options.local else job.page_url)
        print(end="" if is_alone else "\n", flush=True)


def _show_output(job: Job[Any], stream: TextIO) -> None:
    with progress_bar(enabled=True) as show:
        for info in job.events():
            if info.state not in (State.QUEUED, State.STARTING):
                break
            show(info)
    for line in job.follow_logs():
        print(line, file=stream, flush=True)


def _check_is_writable(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise muster.MusterError(
            f"Cannot write in {folder.absolute()}: {error.strerror}; give --save another"
        ) from None


def _folder_by_name(save: Path, name: object, names: Sequence[object]) -> Path | None:
    """Return the folder of one job among those with these names, or None if only its id can name it."""
    if len(names) == 1:
        return save
    is_plain = isinstance(name, str) and re.fullmatch(r"\w[\w -]{0,63}", name, re.ASCII)
    is_unique = [str(each or "").lower() for each in names].count(str(name).lower()) == 1
    return save / str(name) if is_plain and is_unique else None


def _save(job: Job[Any], options: CommandOptions, names: Sequence[str | None]) -> bool:
    """Return whether the artifacts went where they were meant to. A refusal must not stop the command's other jobs."""
    folder = (_folder_by_name(options.save, job.name, names) or options.save / job.id) if options.save else Path(job.id)
    try:
        _save_in(folder, job)
    except muster.FolderConflict as conflict:
        print(f"muster: {conflict.reason if options.local else conflict}", file=sys.stderr)
        if options.local:  # its service ends with this command
            _save_in(Path(job.id) if os.access(".", os.W_OK) else folder / job.id, job)
        return False
    return True


def _save_in(folder: Path, job: Job[Any]) -> None:
    has_a_copy = job.state == State.SUCCEEDED and job.params.get("output")
    saved = job.save_artifacts(folder, where=lambda each: not has_a_copy or each.name in OF_EVERY_JOB)
    print(
        f"Saved {len(saved):,} files; see {folder / 'report.html'}" if saved else f"Job {job.id} has no artifacts.",
        file=sys.stderr,
    )


def _what_became_of(jobs: Sequence[Job[Any]], options: CommandOptions) -> str:
    if options.local:
        return "The service has stopped, and whatever was not saved is gone."
    if not jobs:
        return "The service had not confirmed a job. `muster jobs` shows whether one arrived."
    if not (unended := [job.id for job in jobs if not job.state.ended]):
        return " ".join(f"Job {job.id} has ended as {job.state}." for job in jobs)
    fate = f"Job {unended[0]} goes on" if len(unended) == 1 else f"{len(unended)} jobs go on"
    return f"{fate}.\n  To watch: muster show {unended[0]}\n  To stop:  muster cancel {' '.join(unended)}"
