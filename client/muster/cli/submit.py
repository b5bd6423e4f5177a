"""The commands that start a job."""

import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from muster import Client, Job, JobFailed
from muster._requests import from_keywords
from muster.cli import display
from muster.cli.job_file import read_job_file
from muster.cli.options import (
    MODEL_HELP,
    AsJson,
    Code,
    Cpus,
    Detach,
    Gpus,
    JobId,
    Labels,
    ModelArgs,
    Name,
    Revision,
    Settings,
    TrustRemoteCode,
    Workers,
    json_pairs,
    pairs,
)
from muster.wire.jobs import State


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
        _follow(Client().submit(request, idempotency_key=idempotency_key), detach, as_json)
    elif as_json:
        display.print_json(Client().dry_run(request))
    else:
        print(f"The job is valid, and would run on {Client().dry_run(request).resources}.")


def analyze(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    inputs: Annotated[
        list[str] | None,
        Option("--input", metavar="[NAME=]SHAPE[:DTYPE]", help="Such as 1x3x224x224 or ids=1x128:int64."),
    ] = None,
    batch_size: int | None = None,
    sequence_length: int | None = None,
    code: Code = None,
    revision: Revision = None,
    model_args: ModelArgs = None,
    trust_remote_code: TrustRemoteCode = False,
    name: Name = None,
    labels: Labels = None,
    settings: Settings = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Count a model's MACs, FLOPs and parameters."""
    job = _start(
        "analyze",
        labels,
        settings,
        model=model,
        inputs=inputs and [_input_spec(text) for text in inputs],
        batch_size=batch_size,
        sequence_length=sequence_length,
        code=code,
        revision=revision,
        model_args=json_pairs(model_args),
        trust_remote_code=trust_remote_code,
        name=name,
    )
    _follow(job, detach, as_json)


def download(
    manifest: Annotated[
        str, Argument(help="A list or table of URLs, a folder of them, an S3 prefix, or hf://[datasets/]ORG/NAME.")
    ],
    output: Annotated[str | None, Option("--output", "-o", help="A folder or S3 prefix for a copy.")] = None,
    format: Annotated[str | None, Option(help="webdataset, files or parquet.")] = None,
    shard_size: Annotated[int | None, Option(help="Rows in each shard.")] = None,
    url_column: str | None = None,
    caption_column: str | None = None,
    patterns: Annotated[list[str] | None, Option("--pattern", help="Of files in a prefix or repository.")] = None,
    revision: Revision = None,
    content: Annotated[str | None, Option(help="any, or image to verify each file.")] = None,
    resize: Annotated[int | None, Option(help="Pixels of an image's shorter side.")] = None,
    max_bytes: Annotated[int | None, Option(help="Of one file.")] = None,
    max_failure_rate: Annotated[float | None, Option(help="The share of rows that may fail.")] = None,
    request_timeout_s: Annotated[float | None, Option(help="For one whole request.")] = None,
    per_host_rps: Annotated[float | None, Option(help="Requests a second to one host, over all workers.")] = None,
    headers: Annotated[
        list[str] | None, Option("--header", metavar="'HOST=NAME: VALUE'", help="Goes to that host alone.")
    ] = None,
    robots_txt: Annotated[bool, Option("--robots-txt", help="Obey each site's robots.txt.")] = False,
    workers: Workers = None,
    name: Name = None,
    labels: Labels = None,
    settings: Settings = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Fetch many files into WebDataset shards, plain files or Parquet."""
    job = _start(
        "download",
        labels,
        settings,
        manifest=manifest,
        output=output,
        format=format,
        shard_size=shard_size,
        url_column=url_column,
        caption_column=caption_column,
        patterns=patterns,
        revision=revision,
        content=content,
        resize=resize,
        max_bytes=max_bytes,
        max_failure_rate=max_failure_rate,
        request_timeout_s=request_timeout_s,
        per_host_rps=per_host_rps,
        headers=_headers_by_host(headers or []),
        robots_txt=robots_txt,
        workers=workers,
        name=name,
    )
    _follow(job, detach, as_json)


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
    weights: Annotated[str | None, Option(help="A safetensors file or a state dict.")] = None,
    code: Code = None,
    revision: Revision = None,
    model_args: ModelArgs = None,
    trust_remote_code: TrustRemoteCode = False,
    batch_size: int | None = None,
    limit: Annotated[int | None, Option(help="Score only the first so many samples.")] = None,
    dtype: Annotated[str | None, Option(help="float32, bfloat16 or float16.")] = None,
    max_skipped: Annotated[int | None, Option(help="Unreadable samples to allow.")] = None,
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
    job = _start(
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
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
        name=name,
    )
    _follow(job, detach, as_json)


def netcheck(
    sizes: Annotated[list[int] | None, Option("--size", help="Bytes to reduce; repeat for more.")] = None,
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
    """Time and verify an all-reduce on a gang."""
    job = _start(
        "netcheck",
        labels,
        settings,
        sizes=sizes,
        iterations=iterations,
        warmup=warmup,
        workers=workers,
        gpus_per_worker=gpus_per_worker,
        name=name,
    )
    _follow(job, detach, as_json)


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
    _follow(job, detach, as_json)


def _start(kind: str, labels: list[str] | None, settings: list[str] | None, **keywords: Any) -> Job[Any]:
    return Client().submit(from_keywords(kind, {**keywords, "labels": pairs(labels), **json_pairs(settings)}))


def _follow(job: Job[Any], detach: bool, as_json: bool) -> None:
    if detach and not as_json:
        print(job.id)
        return
    if not detach:
        try:
            with suppress(JobFailed):  # shown below, with the rest of the job
                job.wait(progress=True)
        except KeyboardInterrupt:
            print(f"Job {job.id} goes on. To stop it: muster cancel {job.id}", file=sys.stderr)
            raise Exit(130) from None
    (display.print_json if as_json else display.print_job)(job.info)
    if job.state in (State.FAILED, State.CANCELLED):
        raise Exit(1)


def _input_spec(text: str) -> dict[str, Any]:
    name, _, rest = text.rpartition("=")
    shape, _, dtype = rest.partition(":")
    try:
        extents = [int(extent) for extent in shape.replace(",", "x").split("x")]
    except ValueError:
        raise BadParameter(f"write the shape in {text!r} like 1x3x224x224") from None
    return {"shape": extents, "dtype": dtype or "float32", "name": name or None}


def _headers_by_host(texts: list[str]) -> dict[str, dict[str, str]]:
    by_host: dict[str, dict[str, str]] = {}
    for text in texts:
        if not (parts := re.fullmatch(r"([^=\s]+)=([^:]+):(.*)", text, re.DOTALL)):
            raise BadParameter("write it like 'data.example.com=Authorization: Bearer TOKEN'", param_hint="--header")
        by_host.setdefault(parts[1], {})[parts[2].strip()] = parts[3]
    return by_host
