"""The commands that look into a model."""

import re
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from muster.cli.options import (
    MODEL_HELP,
    AsJson,
    Code,
    Detach,
    Dtype,
    Gpus,
    Labels,
    ModelArgs,
    Name,
    Revision,
    Settings,
    TrustRemoteCode,
    json_pairs,
)
from muster.cli.starting import follow, start


def analyze(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    inputs: Annotated[
        list[str] | None,
        Option("--input", metavar="[NAME=]SHAPE[:DTYPE]", help="Such as 1x3x224x224 or ids=1x128:int64."),
    ] = None,
    batch_size: int | None = None,
    sequence_length: int | None = None,
    dtype: Dtype = None,
    find: Annotated[str | None, Option(metavar="SUFFIX", help="List the modules whose names end so.")] = None,
    highlight: Annotated[list[str] | None, Option(metavar="PATTERN", help="Mark modules in the graph.")] = None,
    freeze_fraction: Annotated[float | None, Option(help="Plan a fine-tuning with this share frozen.")] = None,
    trainable: Annotated[list[str] | None, Option(metavar="PREFIX", help="Train these all the same.")] = None,
    measure: Annotated[bool, Option("--measure", help="Time the model on the job's device.")] = False,
    gpus_per_worker: Gpus = None,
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
    job = start(
        "analyze",
        labels,
        settings,
        model=model,
        inputs=inputs and [_input_spec(text) for text in inputs],
        batch_size=batch_size,
        sequence_length=sequence_length,
        dtype=dtype,
        find=find,
        highlight=highlight,
        freeze_fraction=freeze_fraction,
        trainable=trainable,
        measure=measure,
        gpus_per_worker=gpus_per_worker,
        code=code,
        revision=revision,
        model_args=json_pairs(model_args),
        trust_remote_code=trust_remote_code,
        name=name,
    )
    follow(job, detach, as_json)


def check(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    weights_argument: Annotated[str | None, Argument(metavar="[WEIGHTS]", help="The checkpoint.")] = None,
    weights: Annotated[str | None, Option(help="The same as the argument.")] = None,
    reference: Annotated[str | None, Option(help="The checkpoint that it was pruned or converted from.")] = None,
    forbidden_ops: Annotated[list[str] | None, Option("--forbid", metavar="OP", help="Repeat for more.")] = None,
    inputs: Annotated[
        list[str] | None,
        Option("--input", metavar="[NAME=]SHAPE[:DTYPE] | [NAME=]FILE", help="Such as 1x3x224x224 or ids=ids.npy."),
    ] = None,
    outputs: Annotated[list[str] | None, Option("--output", metavar="MODULE", help="Save its output too.")] = None,
    export: Annotated[bool, Option("--export", help="Save the program with torch.export.")] = False,
    batch_size: int | None = None,
    sequence_length: int | None = None,
    dtype: Dtype = None,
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
    """Find out whether a checkpoint fits a model and runs."""
    if weights and weights_argument:
        raise BadParameter("give the checkpoint once")
    job = start(
        "check",
        labels,
        settings,
        model=model,
        weights=weights or weights_argument,
        reference=reference,
        forbidden_ops=forbidden_ops,
        inputs=inputs and [_shape_or_file(text) for text in inputs],
        outputs=outputs,
        export=export,
        batch_size=batch_size,
        sequence_length=sequence_length,
        dtype=dtype,
        code=code,
        revision=revision,
        model_args=json_pairs(model_args),
        trust_remote_code=trust_remote_code,
        name=name,
    )
    follow(job, detach, as_json)


def _shape_or_file(text: str) -> dict[str, Any]:
    name, equals, rest = text.partition("=")
    if not (equals and name.isidentifier()):
        name, rest = "", text
    return _input_spec(text) if re.fullmatch(r"[\dx,]+(:\w+)?", rest) else {"file": rest, "name": name or None}


def _input_spec(text: str) -> dict[str, Any]:
    name, _, rest = text.rpartition("=")
    shape, _, dtype = rest.partition(":")
    try:
        extents = [int(extent) for extent in shape.replace(",", "x").split("x")]
    except ValueError:
        raise BadParameter(f"write the shape in {text!r} like 1x3x224x224") from None
    return {"shape": extents, "name": name or None} | ({"dtype": dtype} if dtype else {})
