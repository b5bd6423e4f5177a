"""The commands that look at jobs, or end them."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from muster import Client, MusterError
from muster.cli import display
from muster.cli.options import AsJson, JobId, Labels
from muster.wire.base import suggestion


def jobs(
    state: str | None = None,
    kind: str | None = None,
    labels: Labels = None,
    owner: Annotated[str | None, Option(help="For an admin, who sees everybody's.")] = None,
    limit: Annotated[int, Option(min=1)] = 20,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first."""
    found = [job.info for job in Client().jobs(state=state, kind=kind, label=labels or (), owner=owner, limit=limit)]
    (display.print_json if as_json else display.print_jobs)(found)


def show(job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job, with its result or error."""
    (display.print_json if as_json else display.print_job)(Client().job(job_id).info)


def logs(
    job_id: JobId,
    rank: Annotated[int | None, Option(help="Only this rank's lines.")] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the job ends.")] = False,
) -> None:
    """Print what a job's ranks have printed."""
    job = Client().job(job_id)
    if follow:
        for line in job.follow_logs(rank=rank):
            print(line, flush=True)
    else:
        print(job.logs(rank=rank), end="")


def cancel(job_id: JobId, as_json: AsJson = False) -> None:
    """Stop a job."""
    job = Client().job(job_id).cancel()
    if as_json:
        display.print_json(job.info)
    else:
        print(f"{job.id} {job.state}")


def get(
    job_id: JobId,
    patterns: Annotated[list[str] | None, Argument(metavar="[NAME]...", help="Such as '*.tar'.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="[default: a folder named JOB]")] = None,
) -> None:
    """Save a job's artifacts: all of them, or those named."""
    job = Client().job(job_id)
    names = [artifact.name for artifact in job.artifacts()]
    if not names:
        raise MusterError(f"job {job.id} has no artifacts; its state is {job.state}")
    wanted: set[str] = set()
    for pattern in patterns or ["*"]:
        matches = [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise MusterError(f"job {job.id} has no artifact {pattern!r}{suggestion(pattern, names)}")
        wanted.update(matches)
    for path in job.save_artifacts(output or job.id, where=lambda artifact: artifact.name in wanted):
        print(path)


def compare(
    a: Annotated[str, Argument(help="The baseline evaluation's id.")],
    b: Annotated[str, Argument(help="The other evaluation's id.")],
    limit: Annotated[int, Option(min=0, help="Flipped samples to list.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Show how much B differs from A on the same samples, with 95% intervals, and which samples flipped."""
    (display.print_json if as_json else display.print_comparison)(Client().compare(a, b, limit=limit))


def delete(job_id: JobId) -> None:
    """Remove an ended job, with its logs and artifacts."""
    Client().job(job_id).delete()
    print(f"{job_id} deleted")


def cluster(as_json: AsJson = False) -> None:
    """Show the nodes, what is free on them, the queue and the warm gangs."""
    (display.print_json if as_json else display.print_cluster)(Client().cluster())
