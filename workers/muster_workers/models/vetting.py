"""Checks a Hugging Face model's settings, which can make transformers run code and open any file."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from muster_workers.data.inputs import Inputs
from muster_workers.failures import BadInput, blame

_VOCABULARIES = ("tokenizer.json", "vocab.json", "added_tokens.json")
_NAMES_A_PLACE = re.compile(r"file|path|dir|folder|weight|backbone|architecture|vocab|merges|model$")
_ONLY_A_NOTE = ("_name_or_path", "name_or_path")


def vet(folder: Path, overrides: dict[str, Any], inputs: Inputs) -> None:
    """For a model whose own code is not trusted."""
    documents = {"`model_args`": overrides}
    for file in folder.glob("*.json"):
        if file.name not in _VOCABULARIES:
            with blame(BadInput, f"The model's {file.name} is not JSON"):
                documents[file.name] = json.loads(file.read_bytes())
    for origin, document in documents.items():
        for keys, text in _texts(document):
            if "/" in text and any(key.endswith(("_implementation", "_implementation_internal")) for key in keys):
                raise BadInput(f"{origin} names the kernel {text!r:.200}, which is code; it needs `trust_remote_code`")
            if any(_NAMES_A_PLACE.search(key) and key not in _ONLY_A_NOTE for key in keys):
                for path in _outside(folder, text.removeprefix("local-dir:")):
                    inputs.check(str(path))


def _texts(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(item, (*keys, key))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, keys)
    elif isinstance(value, str) and value:
        yield keys, value


def _outside(folder: Path, text: str) -> Iterator[Path]:
    """What the text might open beyond the folder. Many real models name their author's paths, which lead nowhere."""
    for path in (folder / text, Path(text).absolute()):
        inside = path.is_relative_to(folder) and ".." not in path.relative_to(folder).parts
        if not inside and any(map(os.path.isfile, (path, path / "config.json"))):
            yield path
