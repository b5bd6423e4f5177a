"""`run`: a user's own script or function, on every rank of a gang."""

import json
import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from muster.wire import limits
from muster.wire.backends import FUNCTION
from muster.wire.base import Result, added_field
from muster.wire.communication import Communication, ProfileParams
from muster.wire.runtime import Requirements, Text, Variables
from muster.wire.specs import KindSpec
from muster.wire.uris import DataUri, Uri, inner_path

_MODULE = re.compile(r"[\w-]+(\.[\w-]+)*")


def _checked_entrypoint(entrypoint: str) -> str:
    is_script = entrypoint.endswith(".py")
    if not (inner_path(entrypoint) if is_script else FUNCTION.fullmatch(entrypoint) or _MODULE.fullmatch(entrypoint)):
        raise ValueError("write a script's path within `code`, such as train.py, or MODULE, or MODULE:FUNCTION")
    return entrypoint


class RunParams(ProfileParams):
    code: Uri
    """A .py file, a folder or a zip."""
    entrypoint: Annotated[str, Field(max_length=1024), AfterValidator(_checked_entrypoint)] | None = None
    """A script or a module, started as torchrun would, or `module:function`. By default, `code` itself."""
    args: list[Text] = Field([], max_length=10_000)
    """For a script."""
    kwargs: dict[str, JsonValue] = {}
    """For a function."""
    env: Variables = {}
    pip: Requirements = []
    """Requirements, which are installed over the cluster's own packages."""
    inputs: dict[Annotated[str, Field(pattern=r"^[\w.-]{1,63}$")], DataUri] = added_field({}, max_length=256)
    """Files and folders by name, for `rank.input` and `rank.dataset`."""
    roles: dict[Annotated[str, Field(pattern=r"^[\w-]{1,63}$")], Annotated[int, Field(ge=1, le=limits.WORKERS)]] = (
        Field({}, max_length=64)
    )
    """How many ranks have each role. They are given out in rank order."""

    @property
    def module(self) -> str | None:
        """The module that runs or holds the function, unless the entrypoint is a script."""
        return self.entrypoint.partition(":")[0] if self.entrypoint and not self.entrypoint.endswith(".py") else None

    @property
    def function(self) -> str | None:
        return self.entrypoint if self.module and self.entrypoint != self.module else None

    def uris(self) -> dict[str, str]:
        return {"code": self.code} | {f"inputs.{name}": uri for name, uri in self.inputs.items()}

    def environment(self) -> tuple[dict[str, str], list[str]]:
        return self.env, self.pip

    def entry_files(self) -> list[str]:
        if not self.module:
            return [self.entrypoint.replace("\\", "/")] if self.entrypoint else []
        path = self.module.replace(".", "/")
        return [f"{path}/{'__init__' if self.function else '__main__'}.py", f"{path}.py"]

    def runs_user_code(self) -> bool:
        return True

    def most_useful_workers(self) -> int:
        return 1

    def wants_gpu(self) -> bool:
        return True

    def fixed_workers(self) -> int | None:
        return sum(self.roles.values()) or None

    @model_validator(mode="after")
    def _fits_its_entrypoint(self) -> Self:
        if self.function and self.args:
            raise ValueError("a function takes `kwargs`, not `args`")
        if not self.function and self.kwargs:
            raise ValueError("a script takes `args`, not `kwargs`")
        if "all" in self.roles or sum(self.roles.values()) > limits.WORKERS:
            raise ValueError(f"`roles` may have {limits.WORKERS:,} ranks in all, and none may be called `all`")
        if len(json.dumps([self.args, self.env])) > limits.COMMAND_BYTES:
            raise ValueError(f"`args` and `env` are over the limit of {limits.COMMAND_BYTES >> 20} MiB")
        return self


class RunResult(Result):
    returns: list[JsonValue]
    """What the function gave on each rank. For a script, nulls."""
    communication: Communication | None = None
    code_sha256: str | None = None
    """The hash of the code that ran. A job of the first release has none."""


SPEC = KindSpec(
    name="run",
    params=RunParams,
    result=RunResult,
    implementation="muster_workers.kinds.run.kind:Run",
    runs_a_program=True,
    preemptible=False,
    examples={
        "run": {"code": "s3://code/project.zip", "entrypoint": "train.py", "args": ["--steps", "100"], "profile": True},
        "run a module on a download": {
            "code": "s3://code/project.zip",
            "entrypoint": "pkg.train",
            "inputs": {"train": "s3://datasets/pets"},
            "pip": ["einops"],
        },
    },
)
