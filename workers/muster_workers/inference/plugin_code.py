"""Tells which code a plug-in's task runs. The scoring version covers only the built-in tasks."""

from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

from muster.wire.specs import TaskSpec
from muster.wire.tasks import BUILT_IN_TASKS, ENTRY_POINT_GROUP
from muster_workers.base.hashing import file_sha256, fingerprint


def plugin_fingerprint(task: TaskSpec) -> str:
    """Return a hash of the Python files of the package that implements the task, or "" for a built-in one."""
    if task.name in BUILT_IN_TASKS:
        return ""
    package = import_module(task.implementation.partition(":")[0].partition(".")[0])
    if folders := list(getattr(package, "__path__", ())):
        return fingerprint(Path(folders[0]), lambda file: file.suffix == ".py")
    return file_sha256(Path(package.__file__ or ""))


def plugin_versions(task: TaskSpec) -> dict[str, str]:
    """Return the name and version of the package that declares the task, unless it is built in."""
    entries = () if task.name in BUILT_IN_TASKS else entry_points(group=ENTRY_POINT_GROUP, name=task.name)
    return {entry.dist.name: entry.dist.version for entry in entries if entry.dist}
