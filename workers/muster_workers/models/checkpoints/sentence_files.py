"""Finds the files that sentence-transformers saves beside a model or an adapter."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from muster.wire.uris import inner_path

MODULES = "modules.json"
USAGE = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
"""Early releases named this file after the model's family. The first that is there counts."""

Files = Callable[[str], Path | None]
"""Returns a file of the model by its path, or None if it has none."""

_PACKAGE = "sentence_transformers."


class ListedModule(NamedTuple):
    """An entry of `modules.json`."""

    type: str
    folder: str

    @property
    def kind(self) -> str | None:
        """The name of its class, if that is one of sentence-transformers' own."""
        return self.type.rpartition(".")[2] if self.type.startswith(_PACKAGE) else None

    @property
    def settings(self) -> str:
        return f"{self.folder}/config.json"

    @property
    def weights(self) -> tuple[str, str]:
        """The paths that its weights may have, of which the first is preferred."""
        return f"{self.folder}/model.safetensors", f"{self.folder}/pytorch_model.bin"

    @property
    def paths(self) -> tuple[str, ...]:
        """The files of its own that decide the vectors."""
        return {"Pooling": (self.settings,), "Dense": (self.settings, *self.weights)}.get(self.kind or "", ())


def listed_modules(files: Files) -> list[ListedModule]:
    """Return the modules that a text passes through. A model that sentence-transformers did not save has none."""
    entries = json.loads(file.read_bytes()) if (file := files(MODULES)) else []
    return [ListedModule(str(each["type"]), _inside(each["path"])) for each in entries]


def _inside(folder: str) -> str:
    if (path := inner_path(folder)) is None:
        raise ValueError(f"the module {folder!r:.200} lies outside its folder")
    return str(path)
