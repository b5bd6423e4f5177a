"""The commands that start a job."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from muster import Client
from muster.cli import display
from muster.cli.job_file import read_job_file
from muster.cli.options import (
    MODEL_HELP,
    AsJson,
    Code,
    Cpus,
    Detach,
    Dtype,
    Gpus,
    JobId,
    Labels,
    ModelArgs,
    Name,
    Profile,
    Revision,
    Settings,
    TrustRemoteCode,
    Weights,
    Workers,
    json_pairs,
)
from muster.cli.starting import follow, start


def submit(
    file: Annotated[Path, Argument(help="A job as YAML or JSON; - reads standard input.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Validate the job and store nothing.")] = False,
    idempotency_key: Annotated[str | None, Option(help="The same key gives the same job again.")] = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Run the job in a file."""
    request = read_job_file(file)
    if not dry_run:
        follow(Client().submit(request, idempotency_key=idempotency_key), detach, as_json)
    elif as_json:
        display.print_json(Client().dry_run(request))
    else:
        print(f"The job is valid, and would run on {Client().dry_run(request).resources}.")


def evaluate(
    task: Annotated[
        str, Option(help="image-classification, text-classification, language-modeling, multiple-choice or custom.")
    ],
    data: Annotated[str, Option(help="A table, shards, class folders, plain text, or job://ID of a download.")],
    model_argument: Annotated[str | None, Argument(metavar="[MODEL]", help=MODEL_HELP)] = None,
    model: Annotated[str | None, Option(help="The same as the argument.")] = None,
    input_column: str | None = None,
    pair_column: Annotated[str | None, Option(help="The second text of a pair.")] = None,
    choices_columns: Annotated[
        list[str] | None, Option("--choices-column", help="One of lists, or repeat for each choice.")
    ] = None,
    label_column: str | None = None,
    label_map: Annotated[list[str] | None, Option(metavar="LABEL=CLASS", help="Repeat for more.")] = None,
    entrypoint: Annotated[str | None, Option(help="MODULE:FUNCTION of a custom task.")] = None,
    metrics_entrypoint: Annotated[str | None, Option(help="MODULE:FUNCTION that computes its metrics.")] = None,
    window: Annotated[int | None, Option(help="The most tokens that a language model sees at once.")] = None,
    weights: Weights = None,
    code: Code = None,
    revision: Revision = None,
    model_args: ModelArgs = None,
    trust_remote_code: TrustRemoteCode = False,
    batch_size: int | None = None,
    limit: Annotated[int | None, Option(help="Score only the first so many samples.")] = None,
    dtype: Dtype = None,
    max_skipped: Annotated[int | None, Option(help="Unreadable samples to allow.")] = None,
    profile: Profile = False,
    workers: Workers = None,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    name: Name = None,
    labels: Labels = None,
    settings: Settings = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Score a model on data."""
    if bool(model) == bool(model_argument):
        raise BadParameter("name one model, as the argument or with --model")
    choices = choices_columns[0] if choices_columns and len(choices_columns) == 1 else choices_columns or None
    job = start(
        "evaluate",
        labels,
        settings,
        model=model or model_argument,
        task=task,
        data=data,
        columns={"input": input_column, "input_pair": pair_column, "choices": choices, "label": label_column},
        label_map=json_pairs(label_map),
        entrypoint=entrypoint,
        metrics_entrypoint=metrics_entrypoint,
        window=window,
        weights=weights,
        code=code,
        revision=revision,
        model_args=json_pairs(model_args),
        trust_remote_code=trust_remote_code,
        batch_size=batch_size,
        limit=limit,
        dtype=dtype,
        max_skipped=max_skipped,
        profile=profile,
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
        name=name,
    )
    follow(job, detach, as_json)


def netcheck(
    ops: Annotated[list[str] | None, Option("--op", help="Such as all_gather; repeat for more.")] = None,
    sizes: Annotated[list[int] | None, Option("--size", help="Bytes; repeat for more.")] = None,
    iterations: int | None = None,
    warmup: int | None = None,
    workers: Workers = None,
    gpus_per_worker: Gpus = None,
    name: Name = None,
    labels: Labels = None,
    settings: Settings = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Time and verify collectives on a gang."""
    job = start(
        "netcheck",
        labels,
        settings,
        ops=ops,
        sizes=sizes,
        iterations=iterations,
        warmup=warmup,
        workers=workers,
        gpus_per_worker=gpus_per_worker,
        name=name,
    )
    follow(job, detach, as_json)


def retry(
    job_id: JobId,
    workers: Workers = None,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    memory_gb_per_worker: Annotated[float | None, Option(help="Memory for each rank.")] = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Run an ended job again as a new one, reusing its finished work."""
    ended = Client().job(job_id)
    job = ended.retry(
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
        memory_gb_per_worker=memory_gb_per_worker,
    )
    follow(job, detach, as_json)
