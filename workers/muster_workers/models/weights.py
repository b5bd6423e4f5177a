"""A user's checkpoint. Loading one never runs code from it."""

import json
import pickle
import re
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import nn

from muster.wire.redaction import redact_uri
from muster_workers.data.folders import beside, files_under
from muster_workers.data.inputs import Inputs, file_name
from muster_workers.failures import BadInput, blame
from muster_workers.models.fingerprint import file_sha256, sha256_of_files

_WRAPPERS = ("state_dict", "model_state_dict", "model")
_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")  # left by DDP and by torch.compile
# In a folder, the first of these that matches anything is the checkpoint.
_IN_A_FOLDER = (
    r".*\.safetensors\.index\.json",
    r".*\.safetensors",
    r".*\.index\.json",
    r"pytorch_model\.bin",
    r".*\.(pth?|bin|ckpt)",
)
_SHARD = re.compile(r"-\d+-of-(\d+)\.safetensors$")


@dataclass(frozen=True)
class Checkpoint:
    paths: tuple[Path, ...]
    name: str

    @classmethod
    def at(cls, uri: str, inputs: Inputs) -> "Checkpoint":
        """One file, an index of shards, or a folder that holds either."""
        found = files_under(inputs, uri)
        files = [uri] if found is None else [found[name].uri for name in _chosen(list(found), uri)]
        if file_name(files[0]).endswith(".json"):
            with blame(BadInput, f"{redact_uri(files[0])} is not an index of shards"):
                shards = sorted(set(json.loads(inputs.file(files[0]).read_bytes())["weight_map"].values()))
                files = [beside(files[0], shard) for shard in shards]
        return cls(tuple(map(inputs.file, files)), redact_uri(uri))

    @cached_property
    def sha256(self) -> str:
        with blame(BadInput, f"Cannot read {self.name}"):
            return sha256_of_files(list(map(file_sha256, self.paths)))

    def tensors(self, own_names: Collection[str] = ()) -> dict[str, Any]:
        """Mapped from the files, not read, where their format allows. Prefixes are made those of `own_names`."""
        state: dict[str, Any] = {}
        for path in self.paths:
            if twice := sorted(state.keys() & (shard := self._unwrapped(path)).keys()):
                raise BadInput(f"Several files of {self.name} hold {some_of(twice)}")
            state |= shard
        own = {_PREFIXES.sub("", name): name for name in own_names}
        renamed = {own.get(bare := _PREFIXES.sub("", name), bare): tensor for name, tensor in state.items()}
        return renamed if len(renamed) == len(state) and len(own) == len(own_names) else state

    def load_into(self, module: nn.Module) -> None:
        """Replace every weight of the module, or refuse."""
        own = module.state_dict(keep_vars=True)
        state: Any = OrderedDict(self.tensors(own))
        state._metadata = getattr(own, "_metadata", None)  # by which some layers know the layout of their weights
        with blame(BadInput, f"{self.name} does not fit the model"):
            _, unexpected = module.load_state_dict(state, strict=False)
        refuse_random_layers(self.name, expected_of([own], state).missing_from(state))
        if unexpected:
            raise BadInput(f"{self.name} has weights that the model has no place for: {some_of(unexpected)}")

    def _unwrapped(self, path: Path) -> Mapping[str, Any]:
        with blame(BadInput, f"{self.name} is neither safetensors nor a state dict, or is cut short"):
            state = self._read(path)
        for wrapper in _WRAPPERS:
            if isinstance(state, Mapping) and isinstance(state.get(wrapper), Mapping):
                state = state[wrapper]
        if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
            raise BadInput(f"{self.name} holds a {type(state).__name__}, not a state dict")
        return state

    def _read(self, path: Path) -> object:
        if is_safetensors(path):
            return safetensors.torch.load_file(path)
        try:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError:
            raise BadInput(
                f"{self.name} is not a checkpoint, or holds more than tensors and would have to be unpickled; "
                "save the model's state_dict(), or safetensors"
            ) from None


class Expected(NamedTuple):
    """What a checkpoint should hold."""

    tensors: Mapping[str, Any]
    may_lack: Callable[[str], object] = lambda name: False
    may_add: Callable[[str], object] = lambda name: False

    def ties(self) -> list[list[str]]:
        """The names of each tensor that has several."""
        names = defaultdict[int, list[str]](list)
        for name, tensor in self.tensors.items():
            names[id(tensor)] += [name] * isinstance(tensor, torch.Tensor)
        return [each for each in names.values() if len(each) > 1]

    def missing_from(self, names: Collection[str]) -> list[str]:
        # safetensors keeps a tied weight under one of its names only, and old files count no batches.
        present = {id(self.tensors[name]) for name in names if name in self.tensors}
        absent = (name for name, tensor in self.tensors.items() if id(tensor) not in present)
        return [name for name in absent if not (name.endswith("num_batches_tracked") or self.may_lack(name))]


def expected_of(layouts: Sequence[Mapping[str, Any]], names: Collection[str]) -> Expected:
    """Of the ways in which a model's weights may be named, the one that shares most with these names."""
    return Expected(max(layouts, key=lambda layout: sum(name in layout for name in names)))


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def holds_checkpoint(folder: Path) -> bool:
    return any(re.fullmatch(pattern, file.name) for file in folder.iterdir() for pattern in _IN_A_FOLDER)


def _chosen(names: list[str], uri: str) -> list[str]:
    for pattern in _IN_A_FOLDER:
        if found := [name for name in names if "/" not in name and re.fullmatch(pattern, name)]:
            counts = {int(match[1]) if (match := _SHARD.search(name)) else 1 for name in found}
            if counts != {len(found)}:
                raise BadInput(
                    f"{redact_uri(uri)} holds {some_of(found)}, which are not one whole checkpoint; name one"
                )
            return found
    raise BadInput(f"{redact_uri(uri)} holds no safetensors files and no state dict")


def refuse_random_layers(checkpoint: str, missing: Iterable[str]) -> None:
    if names := sorted(missing):
        raise BadInput(
            f"{checkpoint} has no weights that fit {some_of(names)}. They would be randomly initialised, "
            "and the scores meaningless; give `weights` that were trained for this model and task"
        )


def some_of(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
