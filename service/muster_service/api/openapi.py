"""The parts of the OpenAPI document that FastAPI cannot derive, because the routes parse their own bodies."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from muster.wire.access import CapsRequest, TokenRequest
from muster.wire.base import Request
from muster.wire.kinds import KINDS
from muster.wire.problems import Problem
from muster.wire.requests import REQUEST_TYPES, JobChanges, RetryRequest
from muster.wire.specs import TaskSpec
from muster.wire.task_params import TaskParams
from muster.wire.tasks import installed_tasks
from muster.wire.uploads import UploadRequest

_REFERENCE = "#/components/schemas/{model}"
_WEBHOOK = {"url": "https://ci.example.com/hooks/muster", "secret": "whsec_" + "A" * 43 + "="}
_ON_SPARE_ROOM = {"priority": -1, "preemptible": True, "resources": {"workers": 8, "min_workers": 1}}
_BODIES = (CapsRequest, JobChanges, RetryRequest, TokenRequest, UploadRequest)


def _content(media_type: str, *models: str) -> dict[str, Any]:
    references = [{"$ref": _REFERENCE.format(model=model)} for model in models]
    return {"content": {media_type: {"schema": {"oneOf": references} if models[1:] else references[0]}}}


def json_body(model: type[BaseModel], *, required: bool = True) -> dict[str, Any]:
    return {"requestBody": {"required": required, **_content("application/json", model.__name__)}}


def _job_examples() -> dict[str, Any]:
    """Return the examples in the kinds' and the tasks' specs, as whole requests."""
    of_kinds = {
        summary: {"kind": kind.name, "params": params}
        for kind in KINDS.values()
        for summary, params in kind.examples.items()
    }
    return of_kinds | {
        summary: {"kind": task.kinds[0], "params": {"task": task.name, **params}}
        for task in installed_tasks().values()
        for summary, params in task.examples.items()
    }


def _with_examples(body: dict[str, Any], examples: dict[str, Any]) -> dict[str, Any]:
    body["requestBody"]["content"]["application/json"]["examples"] = {
        summary: {"summary": summary, "value": value} for summary, value in examples.items()
    }
    return body


JOB_BODY = _with_examples(
    {"requestBody": {"required": True, **_content("application/json", *(f"{kind.title()}Job" for kind in KINDS))}},
    _job_examples()
    | {
        "any job with a webhook": {"kind": "netcheck", "params": {}, "notify": _WEBHOOK},
        "any job on what is free, giving way to urgent ones": {"kind": "netcheck", "params": {}, **_ON_SPARE_ROOM},
    },
)
CHANGES_BODY = _with_examples(
    json_body(JobChanges),
    {"share with two teams": {"shared_with": ["nlp", "vision"]}, "keep for good": {"pinned": True, "name": "baseline"}},
)
CAPS_BODY = _with_examples(
    json_body(CapsRequest), {"twice the usual share": {"weight": 2, "max_priority": 10, "gpus": 16, "memory_gb": 512}}
)
RETRY_BODY = _with_examples(
    json_body(RetryRequest, required=False),
    {"on more workers": {"resources": {"workers": 8}}, "with the rest of its pipeline": {"dependents": True}},
)
PROBLEMS: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request was refused.", **_content("application/problem+json", "Problem")},
    "5XX": {
        "description": "The service cannot answer now.",
        **_content("application/problem+json", "Problem"),
    },
}


def document(app: FastAPI) -> dict[str, Any]:
    described = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    models: list[Any] = [*REQUEST_TYPES.values(), *(kind.result for kind in KINDS.values()), *_BODIES, Problem]
    models += dict.fromkeys(task.args for task in installed_tasks().values() if task.args not in (None, Request))
    references, schemas = models_json_schema([(model, "validation") for model in models], ref_template=_REFERENCE)
    definitions = schemas["$defs"]
    for kind, model in REQUEST_TYPES.items():
        job = definitions.pop(references[model, "validation"]["$ref"].rpartition("/")[2])
        job["properties"]["kind"] = {"const": kind}
        definitions[f"{kind.title()}Job"] = job | {"title": f"{kind.title()}Job"}
    for spec in (each for each in KINDS.values() if issubclass(each.params, TaskParams)):
        tasks = [task for task in installed_tasks().values() if spec.name in task.kinds]
        definitions[spec.params.__name__]["properties"]["task"] |= {
            "enum": [task.name for task in tasks],
            "description": "\n".join(_task_line(task, references) for task in tasks),
        }
    described["components"]["schemas"] |= definitions
    described["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for path, operations in described["paths"].items():
        if path.startswith("/v1"):
            for operation in operations.values():
                operation["security"] = [{"token": []}]
    return described


def _task_line(task: TaskSpec, references: Mapping[Any, Any]) -> str:
    """Describe a task as an item of a Markdown list."""
    line = f"- `{task.name}`: {task.summary}"
    if arguments := references.get((task.args, "validation")):
        line += f" Its `task_args` are `{arguments['$ref'].rpartition('/')[2]}`."
    ranking = [f"`{name}` ({metric.better} is better)" for name, metric in task.metrics.items() if metric.better]
    return f"{line} Its metrics are {', '.join(ranking)}." if ranking else line
