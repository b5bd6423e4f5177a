"""Options that several commands share."""

import json
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

JobId = Annotated[str, Argument(metavar="JOB", help="The job's id.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Detach = Annotated[bool, Option("--detach", "-d", help="Print the job's id and do not wait.")]

Workers = Annotated[int | None, Option("--workers", "-n", help="Ranks in the gang.")]
Cpus = Annotated[float | None, Option(help="CPUs for each rank.")]
Gpus = Annotated[int | None, Option(help="GPUs for each rank.")]
Name = Annotated[str | None, Option(help="A name to know the job by.")]
Labels = Annotated[list[str] | None, Option("--label", metavar="KEY=VALUE", help="Repeat for more.")]
Settings = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="FIELD=VALUE",
        help="Any other param, job field or resource, such as priority=5. VALUE is JSON or plain text.",
    ),
]

MODEL_HELP = "torchvision:NAME, timm:NAME, hf:REPO_OR_FOLDER, python:MODULE:FACTORY or exported:URI."
Code = Annotated[str | None, Option(help="The .py file, folder or zip of a python: model or a custom task.")]
Weights = Annotated[str | None, Option(help="A safetensors file, a state dict, or a folder of shards.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16.")]
Profile = Annotated[bool, Option("--profile", help="Record where the communication goes.")]
Revision = Annotated[str | None, Option(help="A hub branch, tag or commit.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run an hf: model's own Python files.")]
ModelArgs = Annotated[
    list[str] | None,
    Option("--model-arg", metavar="NAME=VALUE", help="A constructor argument or config override."),
]


def pairs(items: list[str] | None) -> dict[str, str]:
    for item in items or []:
        if "=" not in item:
            raise BadParameter(f"write {item!r} as NAME=VALUE")
    return dict(item.split("=", 1) for item in items or [])


def json_pairs(items: list[str] | None) -> dict[str, Any]:
    return {name: _json_or_text(value) for name, value in pairs(items).items()}


def _json_or_text(value: str) -> Any:
    try:
        # As text, Python's False would be true to a constructor.
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return value
