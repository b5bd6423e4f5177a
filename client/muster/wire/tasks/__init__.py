"""The tasks of `evaluate` and `predict`. Each built-in one has a module here with its `SPEC`; plug-ins add others."""

from functools import cache

from muster.errors import MusterError
from muster.wire.specs import TaskSpec, specs_in

ENTRY_POINT_GROUP = "muster.tasks"

BUILT_IN_TASKS: dict[str, TaskSpec] = specs_in(__name__)


class BrokenPlugin(MusterError):
    """An installed package declares a task that cannot be used."""


def find_task(name: str) -> TaskSpec | None:
    """Return the task's spec if it is installed here. Plug-ins are imported only for a name that is not built in."""
    return BUILT_IN_TASKS.get(name) or installed_tasks().get(name)


@cache
def installed_tasks() -> dict[str, TaskSpec]:
    """Return the built-in tasks and those of all plug-ins. Raises `BrokenPlugin`."""
    from importlib.metadata import entry_points  # It is slow to import.

    tasks = dict(BUILT_IN_TASKS)
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        plugin = f"The plug-in task {entry.name} ({entry.value})"
        try:
            spec = entry.load()
        except Exception as error:
            raise BrokenPlugin(f"{plugin} cannot be imported: {error!r}; repair or uninstall it") from error
        if not isinstance(spec, TaskSpec) or spec.name != entry.name:
            raise BrokenPlugin(f"{plugin} must be a TaskSpec with the name {entry.name!r}")
        if spec.name in tasks:
            raise BrokenPlugin(f"{plugin} has the name of another task; uninstall one of the two")
        tasks[spec.name] = spec
    return tasks
