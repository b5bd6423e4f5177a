"""The files through which a user's program talks to the rank that started it. It imports nothing heavy."""

import math
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

FOLDER_VARIABLE = "MUSTER_HANDOVER"
CHECKPOINTS_VARIABLE = "MUSTER_CHECKPOINTS"

ORDER = "order.json"
PROGRESS = "progress.json"
RETURNED = "returned.json"
RAISED = "raised.json"
CALLS = "calls.pickle"
ARTIFACTS = "artifacts"
UNFINISHED = ".unfinished-"

MUSTERS_ARTIFACTS = (
    "result.json",
    "logs.txt",
    "report.html",
    "communication.txt",
    "communication.parquet",
    "communication.trace.json",
)


def folder() -> Path | None:
    """None outside Muster."""
    return Path(os.environ[FOLDER_VARIABLE]) if FOLDER_VARIABLE in os.environ else None


def write(path: Path, content: bytes | Path) -> None:
    """A reader sees it whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(UNFINISHED + uuid.uuid4().hex)
    if isinstance(content, Path):
        shutil.copyfile(content, unfinished)
    else:
        unfinished.write_bytes(content)
    unfinished.replace(path)


def as_json(value: Any) -> Any:
    """Tensors and arrays become lists, and NaN null. Raises `TypeError` for what JSON has no form for."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {as_json(str(key)): as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(as_json, value))
    if isinstance(value, str):  # which a database must be able to hold
        return value.encode(errors="backslashreplace").decode().replace("\0", "\\0")
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    raise TypeError(f"JSON cannot carry a {type(value).__name__}")
