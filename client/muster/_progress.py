"""Shows a job's progress on standard error while somebody waits for it."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from muster.wire.jobs import JobInfo

_LINE_EVERY_S = 30


def status_of(job: JobInfo) -> str:
    if job.waiting_reason:
        return f"{job.state}: {job.waiting_reason}"
    return f"{job.state}, attempt {job.attempt}" if job.attempt > 1 else job.state


def amount_done(job: JobInfo) -> str:
    progress = job.progress
    return f"{progress.done:,}/{progress.total:,} {progress.unit}" if progress.total else ""


def amount_and_speed(job: JobInfo) -> str:
    progress, parts = job.progress, [amount_done(job)]
    if progress.per_s is not None:
        parts.append(f"{progress.per_s:,.{0 if progress.per_s >= 10 else 1}f} {progress.unit}/s")
    if progress.bytes_per_s is not None:
        parts.append(f"{progress.bytes_per_s / 1e6:,.1f} MB/s")
    if progress.seconds_left is not None:
        parts.append(f"{timedelta(seconds=round(min(progress.seconds_left, 10**9)))} left")
    return ", ".join(parts)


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
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task("", total=None, amount="")
        yield lambda job: bar.update(
            task,
            description=status_of(job),
            completed=job.progress.done,
            total=job.progress.total,
            amount=amount_and_speed(job),
        )


def _line_for_each_status() -> Callable[[JobInfo], None]:
    shown, shown_at = None, 0.0

    def show(job: JobInfo) -> None:
        nonlocal shown, shown_at
        is_due = job.progress.per_s is not None and time.monotonic() > shown_at + _LINE_EVERY_S
        if shown != status_of(job) or is_due:
            shown, shown_at = status_of(job), time.monotonic()
            print(f"{job.id} {shown}" + (f": {amount_and_speed(job)}" if is_due else ""), file=sys.stderr)

    return show
