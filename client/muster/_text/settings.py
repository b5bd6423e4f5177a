"""A job's settings, written briefly."""

import json
import re
from collections.abc import Mapping

_JOB_PREFIX = re.compile(r"job://[^/]+/(?=.)")


def setting_text(value: object) -> str:
    is_plain = isinstance(value, str) and value.isprintable() and value == value.strip() != ""
    return str(value) if is_plain else json.dumps(value, ensure_ascii=not str(value).isprintable())


def settings_text(settings: Mapping[str, object]) -> str:
    """Write them like `weights=epoch3.safetensors, dtype=float16`."""
    return ", ".join(f"{name.removeprefix('params.')}={setting_text(value)}" for name, value in settings.items())


def swept_text(values: Mapping[str, object], matrix: Mapping[str, object]) -> str:
    """Write a sweep's row. What a pattern has matched needs no job's id, since all rows have the same."""
    brief = {
        field: _JOB_PREFIX.sub("", str(value)) if isinstance(matrix.get(field), str) else value
        for field, value in values.items()
    }
    return settings_text(brief)
