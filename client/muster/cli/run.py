"""`muster run`"""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from muster.cli.options import AsJson, Cpus, Detach, Gpus, Labels, Name, Profile, Settings, Workers, json_pairs, pairs
from muster.cli.starting import follow, start


def run(
    entrypoint: Annotated[str, Argument(help="A script, or MODULE:FUNCTION.")],
    args: Annotated[list[str] | None, Argument(help="The script's own, after --.")] = None,
    code: Annotated[str | None, Option(help="The folder or zip that holds it. By default, its file alone.")] = None,
    kwargs: Annotated[list[str] | None, Option("--kwarg", metavar="NAME=VALUE", help="For a function.")] = None,
    env: Annotated[list[str] | None, Option("--env", "-e", metavar="NAME=VALUE", help="Repeat for more.")] = None,
    pip: Annotated[list[str] | None, Option(metavar="REQUIREMENT", help="Repeat for more.")] = None,
    roles: Annotated[list[str] | None, Option("--role", metavar="NAME=COUNT", help="In rank order.")] = None,
    profile: Profile = False,
    workers: Workers = None,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    name: Name = None,
    labels: Labels = None,
    settings: Settings = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Run your own script as torchrun would, or a function, on every rank."""
    code, within = _located(entrypoint, code)
    job = start(
        "run",
        labels,
        settings,
        code=code,
        entrypoint=within,
        args=args,
        kwargs=json_pairs(kwargs),
        env=pairs(env),
        pip=pip,
        roles=json_pairs(roles),
        profile=profile,
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
        name=name,
    )
    follow(job, detach, as_json, with_logs=True)


def _located(entrypoint: str, code: str | None) -> tuple[str, str | None]:
    """The job's `code`, and its `entrypoint` within that."""
    if entrypoint.endswith(".py"):
        if code is None:
            return entrypoint, None
        script, folder = (Path(os.path.abspath(each)) for each in (entrypoint, code))  # noqa: PTH100
        is_from_here = script.is_file() and folder.is_dir() and script.is_relative_to(folder)
        return code, script.relative_to(folder).as_posix() if is_from_here else entrypoint
    file = f"{entrypoint.partition(':')[0]}.py"
    if code is None and not Path(file).is_file():
        raise BadParameter(f"there is no {file} here; give a script, or the folder of the module as --code")
    return code or file, entrypoint
