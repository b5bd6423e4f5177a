"""Indexes an evaluation's result for the leaderboard, and decides which results may be ranked together."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from muster.wire.fields import leaves
from muster.wire.metrics import direction_of, main_metric
from muster.wire.secret_values import is_secret_variable
from muster.wire.specs import TaskSpec
from muster.wire.tasks import find_task
from muster_service.store.schema import evaluations, requests, scores

_NOT_SETTINGS = {"model", "task", "data", "split", "subset", "limit", "shuffle", "encoding", "max_skipped", "columns"}
_NOT_SETTINGS |= {"keep", "slices", "require", "directions", "profile", "profile_depth", "resamples", "env"}
_OF_PROVENANCE = ("revision", "weights_sha256", "adapter_sha256", "code_sha256", "device", "preprocessing")
_LONGEST_VALUE = 300
_LONGEST_METRIC = 256
_REQUESTS = sa.select(requests.c.request, requests.c.secret_request).where(requests.c.job == sa.bindparam("job"))


def add(connection: sa.Connection, job: Mapping[str, Any]) -> None:
    shown, whole = connection.execute(_REQUESTS, {"job": job["seq"]}).one()
    summary, rows = entries(job, shown["params"], (whole or shown)["params"].get("env") or {})
    connection.execute(evaluations.insert(), {"job": job["seq"], "summary": summary})
    if rows:
        connection.execute(scores.insert(), rows)


def entries(
    job: Mapping[str, Any], params: Mapping[str, Any], env: Mapping[str, str] = {}
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return what the leaderboard shows of an evaluation, and a row of `scores` for each metric that is defined."""
    result, task = job["result"], find_task(params["task"])
    metrics, origin, stated = result["metrics"], result["provenance"], result.get("directions", {})
    scoring, main = _scoring(params, result, task), main_metric(metrics, task, stated)
    # A user's own scoring may read its settings from `env`. Their values count, but are never shown.
    settings = {name: value for name, value in env.items() if not is_secret_variable(name, value, only_sure=True)}
    settings = settings if params.get("entrypoint") or params.get("metrics_entrypoint") else {}
    scoring |= {"env": sorted(settings)} if settings else {}
    directions = {name: direction_of(name, task, stated) for name in metrics}
    asked = {name: value for name, value in params.items() if name not in _NOT_SETTINGS}
    asked |= {"label_map": asked.get("label_map") or None}
    summary = {
        "job": job["id"],
        **{name: job[name] for name in ("name", "state")},
        **{name: params.get(name) for name in ("model", "task", "data")},
        **{name: result[name] for name in ("samples", "metrics", "intervals")},
        "data_sha256": origin["data_sha256"],
        "directions": directions,
        "scoring": {name: _brief(value) for name, value in scoring.items()},
        "asked": _settings(asked),
        "found": _settings({name: origin.get(name) for name in _OF_PROVENANCE}),
    }
    shared = _digest([params["task"], origin["data_sha256"], scoring, settings])

    def board(name: str) -> int:
        other = task.metrics[name].needs_equal if task and name in task.metrics else None
        return int.from_bytes(_digest([shared.hex(), name, directions[name], metrics.get(other)])[:8], signed=True)

    own = {"job": job["seq"], "owner": job["owner"]}
    return summary, [
        own | {"metric": name, "board": board(name), "is_main": name == main, "value": value}
        for name, value in metrics.items()
        if value is not None and len(name) <= _LONGEST_METRIC and name.isprintable()
    ]


def _scoring(params: Mapping[str, Any], result: Mapping[str, Any], task: TaskSpec | None) -> dict[str, Any]:
    """Return the settings that decide what is asked of a model, and what its answers are worth."""
    origin = result["provenance"]
    defaults = {name: field.default for name, field in task.args.model_fields.items()} if task and task.args else {}
    arguments = {
        name: value
        for name, value in params.get("task_args", {}).items()
        if not (task and name in task.unscored_args) and (name, value) not in defaults.items()
    }
    benchmarks = (result.get("lm_eval") or {}).get("tasks", {})
    prompting, prompt = origin.get("prompting") or {}, params.get("prompt") or {}
    if shots := prompting.get("prompt.shots_sha256"):
        prompt = prompt | {"shots_data": None, "shots_split": None, "shots_sha256": shots}
    settings = {
        "scoring_version": origin.get("scoring_version", 1),
        "task_args": arguments,
        # Whether a model has a chat template is its own affair.
        "prompt": {name: value for name, value in prompt.items() if value and name != "chat"},
        "judge_revision": prompting.get("judge.revision"),
        **{name: (result.get("language_modeling") or {}).get(name) for name in ("unit", "window", "stride")},
        "lm_eval": {name: [each["version"], each["shots"]] for name, each in benchmarks.items()},
        **{name: params.get(name) for name in ("entrypoint", "metrics_entrypoint")},
        "code_sha256": origin["code_sha256"] if params.get("entrypoint") or benchmarks else None,
    }
    return {name: value for name, value in leaves(settings) if ".endpoint." not in name}


def _settings(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields by their dotted names. A mapping with very many stays whole."""
    whole = {name: value for name, value in fields.items() if isinstance(value, dict) and len(value) > 32}
    return {name: _brief(value) for name, value in leaves({**fields, **{name: _brief(whole[name]) for name in whole}})}


def _brief(value: Any) -> Any:
    """Cut a long value short, but so that two which differ still do."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return value if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 20]}... ({_digest(value).hex()[:8]})"


def _digest(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
