"""What a job is about and what came of it, in a few words each."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from muster._text.rounding import rounded
from muster.wire.jobs import JobInfo
from muster.wire.metrics import main_metric
from muster.wire.tasks import BUILT_IN_TASKS

_UPLOAD = re.compile(r"upload://[0-9a-f]{64}/")
_FOLDERS = re.compile(r"^(?:file://)?/.*/(?=[^/]+/?$)")


def title_of(job: JobInfo) -> str:
    return job.name or subject_of(job) or job.kind


def subject_of(job: JobInfo) -> str:
    """Return the job's model, or else its program or its source."""
    params = job.params
    if job.kind == "sweep":
        fields = ", ".join(field.removeprefix("params.") for field in params["matrix"])
        return f"{_subject(params['job'].get('params') or {}) or params['job'].get('kind', 'jobs')} over {fields}"
    if job.kind == "gate":
        return f"{params['candidate']} against {params['baseline']}".replace("job://", "")
    return _subject(params)


def brief_uri(uri: str) -> str:
    """Leave out an upload's hash."""
    return _UPLOAD.sub("", uri)


def outcome_of(job: JobInfo) -> str:
    """Return the main figure of the job's result, or nothing."""
    result = job.result or {}
    with suppress(KeyError):  # The result is of another format, or there is none.
        match job.kind:
            case "evaluate":
                task = BUILT_IN_TASKS.get(job.params["task"])
                return _figure(main_metric(result["metrics"], task, result.get("directions", {})), result["metrics"])
            case "sweep" if result["better"]:
                return f"best {_figure(result['metric'], result['best']['metrics'])}"
            case "gate":
                return f"{result['verdict']['metric']} {result['verdict']['finding']}"
            case "download":
                filtered = f", {result['filtered']:,} filtered" if result.get("filtered") else ""
                return f"{result['succeeded']:,} of {result['rows']:,} files{filtered}"
    return ""


def _subject(params: Mapping[str, Any]) -> str:
    if model := params.get("model"):
        return brief_uri(str(model))
    if source := params.get("entrypoint") or params.get("code") or params.get("manifest"):
        return _FOLDERS.sub("", brief_uri(str(source)))
    if (urls := params.get("urls")) and isinstance(urls, list):  # What a sweep's matrix replaces may be anything.
        return f"{urls[0]}{f' and {len(urls) - 1:,} more' * (len(urls) > 1)}"
    return ""


def _figure(metric: str | None, metrics: Mapping[str, float | None]) -> str:
    value = metrics[metric or ""]
    return f"{metric} {'undefined' if value is None else rounded([value], 4)[0]}"
