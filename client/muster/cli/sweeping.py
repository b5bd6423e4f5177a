"""Makes a sweep of a request, from the option `--over`."""

from collections.abc import Mapping
from typing import Any

from typer import BadParameter

from muster.cli.options import json_pairs
from muster.wire.requests import JobRequest, ResourceRequest

_OF_THE_SWEEP = ("name", "labels", "priority", "after", "notify")


def sweep_of(request: Mapping[str, Any], over: list[str], metric: str | None) -> dict[str, Any]:
    matrix = {_whole_field(field): values for field, values in json_pairs(over).items()}
    if len(matrix) < len(over):
        raise BadParameter("--over names a field twice; list its values together, as in 'dtype=[float32, bfloat16]'")
    job = {name: value for name, value in request.items() if name not in _OF_THE_SWEEP}
    own = {name: value for name, value in request.items() if name in _OF_THE_SWEEP}
    return {"kind": "sweep", "params": {"job": job, "matrix": matrix, "metric": metric}, **own}


def _whole_field(field: str) -> str:
    """Let `weights` stand for `params.weights`, and `workers` for `resources.workers`."""
    first = field.partition(".")[0]
    return (
        field
        if first in JobRequest.model_fields
        else f"{'resources' if first in ResourceRequest.model_fields else 'params'}.{field}"
    )
