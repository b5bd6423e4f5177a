"""How a job names its model."""

import re
from typing import Self

from pydantic import JsonValue, field_validator, model_validator

from muster.wire.base import Line, Params, suggestion
from muster.wire.uris import Uri

_SOURCES = ("torchvision", "timm", "hf", "python")
_FACTORY = re.compile(r"[\w-]+(\.\w+)*:\w+")


class ModelParams(Params):
    model: Line
    """`torchvision:NAME`, `timm:NAME`, `hf:REPO_OR_FOLDER` or `python:MODULE:FACTORY`."""
    revision: Line | None = None
    """A hub branch, tag or commit; for torchvision, the name of the published weights."""
    weights: Uri | None = None
    """A safetensors file or a state dict, in place of the published weights."""
    model_args: dict[str, JsonValue] = {}
    """Constructor arguments, or overrides of a hub model's config."""
    code: Uri | None = None
    """The `.py` file, folder or zip that holds a `python:` model."""

    @property
    def source(self) -> str:
        return self.model.partition(":")[0]

    @property
    def model_name(self) -> str:
        return self.model.partition(":")[2]

    def uris(self) -> list[str]:
        return [uri for uri in (self.weights, self.code) if uri]

    def runs_user_code(self) -> bool:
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
        if source == "python" and not _FACTORY.fullmatch(name):
            raise ValueError("write python:MODULE:FACTORY, as in python:my_net:build")
        return model

    @model_validator(mode="after")
    def _fits_its_source(self) -> Self:
        if self.source == "python" and not self.code:
            raise ValueError("a python: model needs `code`, the URI of its .py file, folder or zip")
        if self.source != "python" and self.code:
            raise ValueError("`code` is only for python: models")
        if self.source == "python" and self.revision:
            raise ValueError("a python: model has no `revision`")
        return self
