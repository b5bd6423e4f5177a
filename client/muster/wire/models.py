"""How a job names its model."""

import json
import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, JsonValue, field_validator, model_validator

from muster.wire import limits
from muster.wire.base import Line, Params, printable, suggestion
from muster.wire.uris import Uri, checked_uri, scheme_of

_SOURCES = ("torchvision", "timm", "hf", "python", "exported")
# With these, the libraries would read files, fetch URLs and run code behind Muster's back.
_LOADER_OPTION = re.compile(r"_|(pretrained(?!_window).*|weights.*|checkpoint_path|cache_dir|trust_remote_code)$")
FUNCTION = re.compile(r"[\w-]+(\.\w+)*:\w+")


def _is_function(name: str) -> str:
    if not FUNCTION.fullmatch(name):
        raise ValueError("write MODULE:FUNCTION, as in my_task:score")
    return name


Function = Annotated[Line, AfterValidator(_is_function)]


class ModelParams(Params):
    model: Annotated[str, Field(min_length=1, max_length=1024), AfterValidator(printable)]
    """`torchvision:NAME`, `timm:NAME`, `hf:REPO_OR_FOLDER`, `python:MODULE:FACTORY` or `exported:URI`."""
    revision: Line | None = None
    """A hub branch, tag or commit; for torchvision, the name of the published weights."""
    weights: Uri | None = None
    """A safetensors file or a state dict, or a folder or index of shards, in place of the published weights."""
    model_args: dict[str, JsonValue] = {}
    """Constructor arguments, or overrides of a hub model's config."""
    code: Uri | None = None
    """The `.py` file, folder or zip that holds a `python:` model or a custom task."""
    trust_remote_code: bool = False
    """Run the Python files and kernels that an `hf:` model names."""

    @property
    def source(self) -> str:
        return self.model.partition(":")[0]

    @property
    def model_name(self) -> str:
        return self.model.partition(":")[2]

    @property
    def model_folder(self) -> str | None:
        """The URI of an `hf:` model that is not on the hub."""
        return self.model_name if self.source == "hf" and _is_place(self.model_name) else None

    def uris(self) -> dict[str, str]:
        place = self.model_name if self.source == "exported" else self.model_folder
        named = {"model": place, "weights": self.weights, "code": self.code}
        return {param: uri for param, uri in named.items() if uri}

    def runs_user_code(self) -> bool:
        return self.has_own_code() or self.trust_remote_code or self.source == "exported"

    def has_own_code(self) -> bool:
        return self.source == "python"

    @field_validator("model")
    @classmethod
    def _names_its_source(cls, model: str) -> str:
        source, colon, name = model.partition(":")
        if not colon:
            guess = "hf" if "/" in model else "torchvision"
            raise ValueError(f"say where the model comes from; did you mean '{guess}:{model}'?")
        if source not in _SOURCES:
            raise ValueError(f"unknown model source {source!r}{suggestion(source, _SOURCES)}")
        if not name:
            raise ValueError(f"name a model after '{source}:'")
        if source == "python" and not FUNCTION.fullmatch(name):
            raise ValueError("write python:MODULE:FACTORY, as in python:my_net:build")
        if source == "hf" and _is_place(name) and scheme_of(checked_uri(name)) not in ("", "file", "upload"):
            raise ValueError("an hf: model is a hub repository, a folder on the cluster, or an uploaded folder")
        if source == "exported":
            checked_uri(name)
        return model

    @field_validator("model_args", mode="before")
    @classmethod
    def _is_small(cls, arguments: object) -> object:
        if len(json.dumps(arguments)) > limits.MODEL_ARGS_BYTES:
            raise ValueError(f"is over the limit of {limits.MODEL_ARGS_BYTES >> 20} MiB")
        return arguments

    @field_validator("revision")
    @classmethod
    def _is_no_path(cls, revision: str | None) -> str | None:
        if revision and (revision.startswith("/") or ".." in revision):  # the hub's cache makes a path of it
            raise ValueError("is not the name of a branch, tag or commit")
        return revision

    @model_validator(mode="after")
    def _fits_its_source(self) -> Self:
        if self.has_own_code() and not self.code:
            raise ValueError("a python: model or a custom task needs `code`, the URI of its .py file, folder or zip")
        if self.code and not self.has_own_code() and self.source != "exported":
            raise ValueError("`code` is only for python: and exported: models, and custom tasks")
        if self.source in ("python", "exported") and self.revision:
            raise ValueError(f"{self.source}: models have no `revision`")
        if self.source == "exported" and self.model_args:
            raise ValueError("exported: models take no `model_args`")
        if self.source != "hf" and self.trust_remote_code:
            raise ValueError("`trust_remote_code` is only for hf: models")
        for name in self.model_args:
            if self.source != "python" and _LOADER_OPTION.match(name):
                raise ValueError(
                    f"`model_args` shapes the model, but {name!r:.80} would steer its loading; "
                    "use the params `weights`, `revision` and `trust_remote_code`"
                )
        return self


def _is_place(name: str) -> bool:
    return name.startswith("/") or bool(scheme_of(name))
