"""Reads the YAML or JSON file that `muster submit` is given."""

import io
import json
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import yaml

from muster._sdk.requests import resolved
from muster.errors import MusterError
from muster.wire import limits
from muster.wire.requests import TOO_DEEP, nests_deeper

_TOO_LARGE = f"holds more than the {limits.REQUEST_BYTES >> 20} MiB that a request may have"
_UNTYPED_PARAMS = ("kwargs", "model_args", "task_args")  # whose values no validation converts or refuses
_EXPONENT = re.compile(r"-?\d+(\.\d+)?[eE][-+]?\d+")
_DIGITS_AS_TEXT = re.compile(r"0\d+|\d+(:\d+)+")


class _OverLimit(Exception):
    pass


def read_job_file(file: Path) -> list[dict[str, Any]]:
    """Return the requests in `file`, or on standard input for `-`. Relative paths start at the file's folder."""
    with nullcontext(sys.stdin.buffer) if str(file) == "-" else file.open("rb") as source:
        content = source.read(limits.REQUEST_BYTES + 1)
    try:
        if len(content) > limits.REQUEST_BYTES:
            raise _OverLimit(_TOO_LARGE)
        requests = [each for document in _decoded(content) for each in _jobs_in(document)]
        if any(nests_deeper(each, limits.NESTING) for each in requests):
            raise _OverLimit(TOO_DEEP)
    except (_OverLimit, RecursionError) as error:
        raise MusterError(f"{file} {error if isinstance(error, _OverLimit) else TOO_DEEP}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise MusterError(f"Line {line} of {file} is not {error.encoding.upper()}; save the file as UTF-8") from None
    except (yaml.YAMLError, ValueError) as error:
        raise MusterError(f"{file} is neither YAML nor JSON: {error}") from None
    if not requests or not all(isinstance(each, dict) for each in requests):
        raise MusterError(f"{file} must hold a job, which is a mapping with `kind` and `params`, or a list of them")
    if len(requests) > limits.PIPELINE_JOBS:
        raise MusterError(f"{file} holds more than the limit of {limits.PIPELINE_JOBS:,} jobs")
    return [resolved(each, file.parent) for each in requests]


def _jobs_in(document: Any) -> list[Any]:
    """Return the jobs of a document: one job, a list, or `jobs:` with a list or a mapping from their names."""
    if isinstance(document, dict) and document.keys() == {"jobs"}:
        document = document["jobs"]
        if isinstance(document, dict):
            return [_named(job, str(name)) for name, job in document.items()]
    return document if isinstance(document, list) else [] if document is None else [document]


def _named(job: Any, name: str) -> Any:
    if isinstance(job, dict) and job.get("name", name) != name:
        raise MusterError(f"The job under {name!r} has another `name`; under `jobs:`, its key is its name")
    return job | {"name": name} if isinstance(job, dict) else job


def _decoded(content: bytes) -> list[Any]:
    text = content.decode(json.detect_encoding(content))
    try:
        return [json.loads(text)]  # first, since YAML refuses JSON that is indented with tabs
    except ValueError:
        _check_limits(text)
        # From a stream, errors quote no line, and so no secret.
        return list(yaml.load_all(io.StringIO(text), _Loader))


def _check_limits(text: str) -> None:
    """Refuse YAML that is too large or deep before it is built. With aliases, a few lines can stand for gigabytes."""
    size, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(io.StringIO(text), _Loader):
        match event:
            case yaml.CollectionStartEvent():
                opened.append((event.anchor, size))
                size += 2
            case yaml.CollectionEndEvent():
                anchor, start = opened.pop()
                sizes[anchor] = size - start
            case yaml.ScalarEvent():
                sizes[event.anchor] = len(event.value) + 2
                size += sizes[event.anchor]
            case yaml.AliasEvent():
                size += sizes.get(event.anchor, 0)
        if size > limits.REQUEST_BYTES or len(opened) > limits.NESTING:
            raise _OverLimit(_TOO_LARGE if size > limits.REQUEST_BYTES else TOO_DEEP)


class _Loader(yaml.SafeLoader):
    """Keeps `name: 2026-01-31` as text, since JSON has no dates."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, value in node.value:
            if any(name in _UNTYPED_PARAMS for name in str(key.value).split(".")):  # A sweep's fields are dotted.
                _retag_numbers(value)
        return super().construct_mapping(node, deep)


def _retag_numbers(node: yaml.Node) -> None:
    """Read numbers as `--kwarg` does. YAML 1.1 takes `1e-3` for text, `010` for 8 and `12:30` for 750."""
    if isinstance(node, yaml.CollectionNode):
        for item in node.value:
            _retag_numbers(item[1] if isinstance(node, yaml.MappingNode) else item)
    elif isinstance(node, yaml.ScalarNode) and not node.style:
        if _EXPONENT.fullmatch(node.value):
            node.tag = "tag:yaml.org,2002:float"
        elif _DIGITS_AS_TEXT.fullmatch(node.value):
            node.tag = "tag:yaml.org,2002:str"


_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.yaml_constructors["tag:yaml.org,2002:str"])
