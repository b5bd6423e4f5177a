"""The commands that look at jobs, or end them."""

import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import muster
from muster.cli.lazy import display
from muster.cli.options import INTERRUPTED, AsJson, JobId, JobIds, Kind, Labels, Owner, Parent, Search, Shared, State


def jobs(
    state: State = None,
    kind: Kind = None,
    labels: Labels = None,
    search: Search = None,
    parent: Parent = None,
    owner: Owner = None,
    shared: Shared = False,
    limit: Annotated[int, Option(min=1, help="Jobs to list.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first.

    \b
    Examples:
      muster jobs --state failed --label team=nlp
      muster jobs --search resnet50
    """
    found = muster.Client().jobs(
        state=state, kind=kind, label=labels or (), q=search, parent=parent, owner=owner, shared=shared, limit=limit
    )
    (display.print_json if as_json else display.print_jobs)([job.info for job in found])


def show(job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job, with its result or error."""
    job = muster.Client().job(job_id)
    if as_json:
        display.print_json(job.info)
    else:
        display.print_job(job.info, job.page_url)


def logs(
    job_id: JobId,
    rank: Annotated[int | None, Option(help="Only this rank's lines.")] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the job ends.")] = False,
) -> None:
    """Print what a job's ranks have printed."""
    job = muster.Client().job(job_id)
    if not follow:
        print(job.logs(rank=rank), end="")
        return
    try:
        for line in job.follow_logs(rank=rank):
            print(line, flush=True)
    except KeyboardInterrupt:
        print(f"\nJob {job.id} goes on. To stop it: muster cancel {job.id}", file=sys.stderr)
        raise Exit(INTERRUPTED) from None


def cancel(job_ids: JobIds, as_json: AsJson = False) -> None:
    """Stop one job or several."""
    found = list(map(muster.Client().job, job_ids))
    ended = [job.cancel().info for job in reversed(found)][::-1]  # a pipeline's last first, or it would fail instead
    if as_json:
        display.print_json(ended if len(ended) > 1 else ended[0])
    else:
        print(*(f"{job.id} {job.state}" for job in ended), sep="\n")


def get(
    job_id: JobId,
    patterns: Annotated[list[str] | None, Argument(metavar="[NAME]...", help="Such as '*.tar'.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="[default: a folder named JOB]")] = None,
    as_json: AsJson = False,
) -> None:
    """Save a job's artifacts: all of them, or those named.

    \b
    Example:
      muster get JOB report.html '*.parquet' -o results/
    """
    from muster.wire.base import suggestion

    job = muster.Client().job(job_id)
    names = [artifact.name for artifact in job.artifacts()]
    if not names:
        raise muster.MusterError(f"job {job.id} has no artifacts; its state is {job.state}")
    wanted: set[str] = set()
    for pattern in patterns or ["*"]:
        matches = [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise muster.MusterError(f"job {job.id} has no artifact {pattern!r}{suggestion(pattern, names)}")
        wanted.update(matches)
    saved = job.save_artifacts(output or job.id, where=lambda artifact: artifact.name in wanted)
    if as_json:
        display.print_json(saved)
    else:
        print(*saved, sep="\n")


def checkpoints(
    job_id: JobId,
    names: Annotated[list[str] | None, Argument(metavar="[NAME]...", help="Save these, as NAME.pt.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="[default: a folder named JOB]")] = None,
    as_json: AsJson = False,
) -> None:
    """List a run job's checkpoints, or save those named.

    \b
    Example:
      muster checkpoints JOB best -o models/
    """
    job = muster.Client().job(job_id)
    if not names:
        (display.print_json if as_json else display.print_checkpoints)(job.checkpoints())
        return
    saved = [job.save_checkpoint(name, Path(output or job.id, f"{name.removesuffix('.pt')}.pt")) for name in names]
    if as_json:
        display.print_json(saved)
    else:
        print(*saved, sep="\n")
