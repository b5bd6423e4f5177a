"""The commands that run jobs which are written down already."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import muster
from muster.cli.options import AsJson, CommandOptions, Cpus, Detach, Gpus, JobId, Local, MinWorkers, Over, Save, Workers


def submit(
    file: Annotated[Path, Argument(help="A job or a pipeline, as YAML or JSON; - reads standard input.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Validate it and store nothing.")] = False,
    idempotency_key: Annotated[str | None, Option(help="The same key gives the same jobs again.")] = None,
    local: Local = False,
    save: Save = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Run the job, or the pipeline of jobs, in a file.

    \b
    Example, for muster submit pipeline.yaml:
      jobs:
        shards:
          kind: download
          params: {manifest: urls.csv}
        scores:
          kind: evaluate
          params: {model: "timm:resnet18.a1_in1k", task: image-classification, data: "job://shards"}
    """
    from muster.cli import display, pipeline
    from muster.cli.following import run_jobs
    from muster.cli.job_file import read_job_file

    requests = read_job_file(file)
    if not dry_run:
        run_jobs(requests, CommandOptions(local, save, detach, as_json), idempotency_key)
        return
    planned = list(pipeline.dry_run(None if local else muster.Client(), requests))
    if as_json:
        display.print_json(planned if len(planned) > 1 else planned[0])
        return
    for place, (request, job) in enumerate(zip(requests, planned, strict=True), 1):
        which = "The job" if len(requests) == 1 else f"Job {request.get('name') or place}"
        print(
            f"{which} is valid" + (f", and would run on {job.resources}." if isinstance(job, muster.JobInfo) else ".")
        )


def sweep(
    file: Annotated[Path, Argument(help="One job, as YAML or JSON; - reads standard input.")],
    over: Over,
    metric: Annotated[
        str | None, Option("--metric", "--rank-by", help="What ranks the jobs. [default: the main one]")
    ] = None,
    local: Local = False,
    save: Save = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Run the job in a file for each combination of some values, and rank the results.

    Each command that runs a job takes --over too.

    \b
    Example:
      muster sweep job.yaml --over 'weights=job://ID/epoch*.safetensors' --over 'dtype=[float32, bfloat16]'
    """
    from muster.cli.following import run_jobs
    from muster.cli.job_file import read_job_file
    from muster.cli.sweeping import sweep_of

    job, *others = read_job_file(file)
    if others:
        raise muster.MusterError(f"{file} holds several jobs; write the sweep among them, and use `muster submit`")
    run_jobs([sweep_of(job, over or [], metric)], CommandOptions(local, save, detach, as_json))


def retry(
    job_id: JobId,
    workers: Workers = None,
    min_workers: MinWorkers = None,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    memory_gb_per_worker: Annotated[float | None, Option(help="Memory for each rank.")] = None,
    dependents: Annotated[bool, Option("--dependents", help="Also the jobs that ended while waiting for it.")] = False,
    save: Save = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Run an ended job again as a new one, reusing its finished work.

    \b
    Examples:
      muster retry JOB --workers 8
      muster retry JOB --dependents
    """
    from muster.cli.following import check_folders, follow

    options = CommandOptions(False, save, detach, as_json)

    def start(client: muster.Client) -> Iterator[tuple[int, muster.Job[Any]]]:
        old = client.job(job_id)
        if not dependents:  # whose folders are not known yet
            check_folders([old.info.model_dump(include={"kind", "params"})], options)
        new = old.retry(
            dependents=dependents,
            workers=workers,
            min_workers=min_workers,
            cpus_per_worker=cpus_per_worker,
            gpus_per_worker=gpus_per_worker,
            memory_gb_per_worker=memory_gb_per_worker,
        )
        return enumerate([new, *new.dependents])

    follow(start, options)
