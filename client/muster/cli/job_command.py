"""Makes a command that runs one kind of job, from a function that declares what is special to it."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from typer import BadParameter

from muster.cli.options import (
    AsJson,
    CommandOptions,
    Cpus,
    Detach,
    Gpus,
    Labels,
    Local,
    Name,
    Save,
    Settings,
    Workers,
    json_pairs,
    pairs,
)

Keywords = dict[str, Any]
T = TypeVar("T")


def job_command(declared: Callable[..., Keywords]) -> Callable[..., None]:
    """Make a command of a function that is named after a kind. Each option becomes the param of its name.

    The function gives the params that need another value; None leaves one out.
    """
    own = inspect.signature(declared).parameters

    def command(
        workers: Workers = None,
        cpus_per_worker: Cpus = None,
        gpus_per_worker: Gpus = None,
        name: Name = None,
        labels: Labels = None,
        settings: Settings = None,
        local: Local = False,
        save: Save = None,
        detach: Detach = False,
        as_json: AsJson = False,
        **options: Any,
    ) -> None:
        from muster._sdk.requests import from_keywords
        from muster.cli.following import run_jobs

        keywords = options | declared(**options) | {"name": name, "labels": pairs(labels)}
        keywords |= {"workers": workers, "cpus_per_worker": cpus_per_worker, "gpus_per_worker": gpus_per_worker}
        for field, value in json_pairs(settings).items():
            keywords = _with_field(keywords, field.removeprefix("params.").split("."), value, field)
        run_jobs([from_keywords(declared.__name__, keywords)], CommandOptions(local, save, detach, as_json))

    *common, _ = inspect.signature(command).parameters.values()
    return _declaring(wraps(declared)(command), [*own.values(), *common])


def with_options_of(shared: Callable[..., Keywords]) -> Callable[[Callable[..., Keywords]], Callable[..., Keywords]]:
    """Give a function the options of `shared` too. Its first parameter gets what `shared` returns for them."""
    theirs = inspect.signature(shared).parameters

    def decorate(declared: Callable[..., Keywords]) -> Callable[..., Keywords]:
        @wraps(declared)
        def both(**options: Any) -> Keywords:
            return declared(shared(**{name: options.pop(name) for name in theirs}), **options)

        _, *own = inspect.signature(declared).parameters.values()
        return _declaring(both, [*theirs.values(), *own])

    return decorate


def _declaring(function: Callable[..., T], parameters: list[inspect.Parameter]) -> Callable[..., T]:
    function.__annotations__ = {each.name: each.annotation for each in parameters}
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


def _with_field(fields: Any, path: list[str], value: Any, whole: str) -> Keywords:
    """Return a copy in which the field at a dotted path, such as `columns.input`, has the value."""
    if not isinstance(fields := {} if fields is None else fields, dict):
        raise BadParameter(f"cannot set {whole}, since what would hold {path[0]!r} is not a mapping")
    name, *rest = path
    return fields | {name: _with_field(fields.get(name), rest, value, whole) if rest else value}
