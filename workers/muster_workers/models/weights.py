"""A user's checkpoint. Loading one never runs code from it."""

import hashlib
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from muster_workers.failures import BadInput, blame

_WRAPPERS = ("state_dict", "model_state_dict", "model")
_PREFIXES = ("module.", "_orig_mod.")  # left by DDP and by torch.compile


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    name: str

    @cached_property
    def sha256(self) -> str:
        with blame(BadInput, f"Cannot read {self.name}"), self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def tensors(self) -> dict[str, torch.Tensor]:
        with blame(BadInput, f"{self.name} is neither safetensors nor a state dict"):
            state = self._read()
        for wrapper in _WRAPPERS:
            if isinstance(state, Mapping) and isinstance(state.get(wrapper), Mapping):
                state = state[wrapper]
        if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
            raise BadInput(f"{self.name} holds a {type(state).__name__}, not a state dict")
        return dict(state)

    def load_into(self, module: nn.Module) -> None:
        """Replace every weight of the module, or refuse."""
        own, state = module.state_dict(keep_vars=True), self.tensors()
        for prefix in _PREFIXES:
            if not state.keys() & own.keys():
                state = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
        with blame(BadInput, f"{self.name} does not fit the model"):
            missing, unexpected = module.load_state_dict(state, strict=False)
        # safetensors keeps a tied weight under one of its names only.
        loaded = {id(own[name]) for name in state.keys() & own.keys()}
        refuse_random_layers(self.name, [name for name in missing if id(own[name]) not in loaded])
        if unexpected:
            raise BadInput(f"{self.name} has weights that the model has no place for: {some_of(unexpected)}")

    def _read(self) -> object:
        with self.path.open("rb") as file:
            if file.read(9)[8:] == b"{":
                return safetensors.torch.load_file(self.path)
        try:
            return torch.load(self.path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise BadInput(
                f"{self.name} is not a checkpoint, or holds more than tensors and would have to be unpickled; "
                "save the model's state_dict(), or safetensors"
            ) from None


def refuse_random_layers(checkpoint: str, missing: Iterable[str]) -> None:
    if names := sorted(missing):
        raise BadInput(
            f"{checkpoint} has no weights that fit {some_of(names)}. They would be randomly initialised, "
            "and the scores meaningless; give `weights` that were trained for this model and task"
        )


def some_of(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
