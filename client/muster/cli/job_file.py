"""Reads the YAML or JSON file that `muster submit` is given."""

import json
import sys
from pathlib import Path
from typing import Any

import yaml

from muster._requests import resolved
from muster.errors import MusterError


def read_job_file(file: Path) -> dict[str, Any]:
    """The request in `file`, or on standard input for `-`. Relative paths start at the file's folder."""
    content = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
    try:
        request = _decoded(content)
    except (yaml.YAMLError, RecursionError) as error:
        raise MusterError(f"{file} is neither YAML nor JSON: {error}") from None
    if not isinstance(request, dict):
        raise MusterError(f"{file} must hold one job: a mapping with `kind` and `params`")
    return resolved(request, file.parent)


def _decoded(content: bytes) -> object:
    text = _text_of(content)
    try:
        return json.loads(text)  # first, since YAML refuses JSON that is indented with tabs
    except ValueError:
        return yaml.load(text, _Loader)


def _text_of(content: bytes) -> str:
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


class _Loader(yaml.SafeLoader):
    """Keeps `name: 2026-01-31` as text, since JSON has no dates."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.yaml_constructors["tag:yaml.org,2002:str"])
