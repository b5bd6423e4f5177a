"""Starts a job for a command, and shows how it goes."""

import sys
from contextlib import suppress
from typing import Any

from typer import Exit

from muster import Client, Job, JobFailed
from muster._requests import from_keywords
from muster.cli import display
from muster.cli.options import (
    json_pairs,
    pairs,
)
from muster.wire.jobs import State


def start(kind: str, labels: list[str] | None, settings: list[str] | None, **keywords: Any) -> Job[Any]:
    return Client().submit(from_keywords(kind, {**keywords, "labels": pairs(labels), **json_pairs(settings)}))


def follow(job: Job[Any], detach: bool, as_json: bool, *, with_logs: bool = False) -> None:
    if detach and not as_json:
        print(job.id)
        return
    if not detach:
        try:
            for line in job.follow_logs() if with_logs else ():
                print(line.rstrip("\n"), file=sys.stderr if as_json else sys.stdout, flush=True)
            with suppress(JobFailed):  # shown below, with the rest of the job
                job.wait(progress=not with_logs)
        except KeyboardInterrupt:
            print(f"Job {job.id} goes on. To stop it: muster cancel {job.id}", file=sys.stderr)
            raise Exit(130) from None
    (display.print_json if as_json else display.print_job)(job.info)
    if job.state in (State.FAILED, State.CANCELLED):
        raise Exit(1)
