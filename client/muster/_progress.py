"""Shows a job's progress on standard error while somebody waits for it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from muster.wire.jobs import JobInfo


def status_of(job: JobInfo) -> str:
    if job.waiting_reason:
        return f"{job.state}: {job.waiting_reason}"
    return f"{job.state}, attempt {job.attempt}" if job.attempt > 1 else job.state


def amount_done(job: JobInfo) -> str:
    progress = job.progress
    return f"{progress.done:,}/{progress.total:,} {progress.unit}" if progress.total else ""


@contextmanager
def progress_bar(*, enabled: bool) -> Iterator[Callable[[JobInfo], None]]:
    if not enabled:
        yield lambda job: None
    elif sys.stderr.isatty():
        yield from _live_bar()
    else:
        yield _line_for_each_status()


def _live_bar() -> Iterator[Callable[[JobInfo], None]]:
    from rich import progress  # slow to import, and most calls never need it
    from rich.console import Console

    with progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[amount]}", markup=False),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task("", total=None, amount="")
        yield lambda job: bar.update(
            task,
            description=status_of(job),
            completed=job.progress.done,
            total=job.progress.total,
            amount=amount_done(job),
        )


def _line_for_each_status() -> Callable[[JobInfo], None]:
    shown = None

    def show(job: JobInfo) -> None:
        nonlocal shown
        if shown != status_of(job):
            shown = status_of(job)
            print(f"{job.id} {shown}", file=sys.stderr)

    return show
