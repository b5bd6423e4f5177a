"""The commands that rename, share, pin and delete jobs."""

import sys
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

import muster
from muster.cli.lazy import display
from muster.cli.options import (
    AnyJobIds,
    AsJson,
    JobId,
    JobIds,
    Kind,
    Labels,
    Name,
    Owner,
    Parent,
    Search,
    State,
    duration_s,
    pairs,
)


def edit(
    job_id: JobId,
    name: Name = None,
    labels: Labels = None,
    unlabel: Annotated[list[str] | None, Option(metavar="KEY", help="A label to remove. Repeat for more.")] = None,
    as_json: AsJson = False,
) -> None:
    """Rename a job, or add and remove labels.

    \b
    Example:
      muster edit JOB --name "March baseline" --label role=baseline
    """
    if name is None and not (labels or unlabel):
        raise BadParameter("give --name, --label or --unlabel")
    job = muster.Client().job(job_id)
    kept = {key: value for key, value in job.labels.items() if key not in (unlabel or ())} | pairs(labels)
    job.update(name=job.name if name is None else name or None, labels=kept)
    if as_json:
        display.print_json(job.info)
    else:
        print(f"{job.id} changed")


def share(
    job_id: JobId,
    owners: Annotated[list[str], Argument(metavar="OWNER...", help="Or '*' for everybody.")],
    as_json: AsJson = False,
) -> None:
    """Let other owners read a job and name it in job://.

    \b
    Example:
      muster share JOB nlp vision
    """
    job = muster.Client().job(job_id).share(*owners)
    (display.print_json if as_json else display.print_readers)(job.info)


def unshare(
    job_id: JobId,
    owners: Annotated[list[str] | None, Argument(metavar="[OWNER]...", help="[default: all]")] = None,
    as_json: AsJson = False,
) -> None:
    """Stop sharing a job with some owners, or with all."""
    job = muster.Client().job(job_id).unshare(*owners or ())
    (display.print_json if as_json else display.print_readers)(job.info)


def pin(job_ids: JobIds) -> None:
    """Keep jobs from retention, and from deleting by filters."""
    for job in list(map(muster.Client().job, job_ids)):
        print(f"{job.pin().id} pinned")


def unpin(job_ids: JobIds) -> None:
    """Let retention remove jobs again."""
    for job in list(map(muster.Client().job, job_ids)):
        print(f"{job.unpin().id} unpinned")


def delete(
    job_ids: AnyJobIds = None,
    state: State = None,
    kind: Kind = None,
    labels: Labels = None,
    search: Search = None,
    parent: Parent = None,
    owner: Owner = None,
    older_than: Annotated[str | None, Option(metavar="TIME", help="Since the job's end, such as 12h or 30d.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Delete nothing, and say what would go.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove ended jobs with their logs and artifacts: those named, or all that match but are not pinned.

    \b
    Examples:
      muster delete JOB
      muster delete --state failed --older-than 30d --dry-run
    """
    if bool(job_ids) == any(
        each is not None for each in (state, kind, labels or None, search, parent, owner, older_than)
    ):
        raise BadParameter("either name jobs, or give filters such as --state failed and --older-than 30d")
    client = muster.Client()
    if job_ids:
        _delete_named(list(map(client.job, job_ids)), dry_run=dry_run, as_json=as_json)
        return
    age_s = None if older_than is None else duration_s(older_than)
    done = client.delete_jobs(
        state=state,
        kind=kind,
        label=labels or (),
        q=search,
        parent=parent,
        owner=owner,
        older_than=age_s,
        dry_run=dry_run,
    )
    if as_json:
        display.print_json(done)
        return
    for why in done.kept.values():
        print(f"Kept: {why}", file=sys.stderr)
    display.print_deletion(done, dry_run=dry_run)


def _delete_named(jobs: "list[muster.Job[Any]]", *, dry_run: bool, as_json: bool) -> None:
    for job in jobs:
        job.delete(dry_run=dry_run)
        if not as_json:
            print(f"{job.id} {'would be ' * dry_run}deleted{', with its jobs' * (job.kind == 'sweep')}")
    if as_json:
        display.print_json(
            muster.Deletion.model_validate(
                {"deleted": [dict(job.info) for job in jobs], "kept": {}, "next_cursor": None}
            )
        )
