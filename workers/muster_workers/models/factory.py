"""`python:MODULE:FACTORY`, a function in the user's own code that returns an `nn.Module`."""

from functools import partial
from typing import Any

import torch
from torch import nn

from muster.wire.analyze import InputSpec
from muster_workers.data.images import in_mode
from muster_workers.failures import BadInput, UserCodeFailed, blame
from muster_workers.models.base import ModelSource, Need
from muster_workers.models.classifier import Classifier
from muster_workers.models.images import to_unit_tensor
from muster_workers.models.language import LANGUAGE_TASKS, LanguageModel
from muster_workers.models.loaded import Loaded
from muster_workers.models.weights import some_of
from muster_workers.user_code import has_drawn_since_seed, seed_all


class Factory(ModelSource):
    failure = UserCodeFailed
    places_layers = True
    doubt_about_inputs = "from the first layer"

    def pin(self, *, with_weights: bool) -> str:
        self.code.function(self.name)  # imported now, outside any device context
        return self.code.sha256

    def build(self, revision: str | None, dtype: torch.dtype | None = None, seed: int = 0) -> nn.Module:
        function = self.code.function(self.name)
        seed_all(seed)  # so that all ranks build the same model
        with blame(UserCodeFailed, f"{self.name} raised"):
            module = function(**self.params.model_args)
        if not isinstance(module, nn.Module):
            raise UserCodeFailed(f"{self.name} must return a torch.nn.Module, not {type(module).__name__}")
        return module.to(dtype) if dtype else module

    def example_inputs(self, module: nn.Module, batch_size: int, sequence_length: int) -> list[InputSpec]:
        match _first_layer(module):
            case nn.Linear(in_features=width) if width:
                return [InputSpec(shape=[batch_size, width])]
            case nn.Conv2d(in_channels=channels) if channels:
                return [InputSpec(shape=[batch_size, channels, 224, 224])]
            case nn.Conv1d(in_channels=channels) if channels:
                return [InputSpec(shape=[batch_size, channels, sequence_length])]
            case nn.Embedding():
                return [InputSpec(shape=[batch_size, sequence_length], dtype="int64")]
            case nn.RNNBase(input_size=width) | nn.MultiheadAttention(embed_dim=width) as layer:
                steps = [batch_size, sequence_length] if layer.batch_first else [sequence_length, batch_size]
                return [InputSpec(shape=[*steps, width])]
        raise BadInput(f"Cannot tell what {self.name} takes from its first layer; give `inputs`")

    def load(self, need: Need) -> Loaded:
        module, warnings = self.build(need.revision), []
        if need.checkpoint:
            need.checkpoint.load_into(module)
        elif random_layers := self._random_layers(module):
            warnings.append(
                f"{self.name} leaves {some_of(random_layers)} randomly initialised (here with seed 0), "
                "so these scores are those of an untrained model; give `weights`"
            )
        return self._for_task(module, need, warnings)

    def _for_task(self, module: nn.Module, need: Need, warnings: list[str]) -> Loaded:
        preprocess, classes = self._carried(module, "preprocess"), self._carried(module, "classes")
        if need.task == "image-classification":
            preprocess = _for_images(preprocess, self._channels(module))
        if need.task == "custom":
            return Loaded(module, preprocess, warnings)
        if preprocess is None:
            raise BadInput(f"For {need.task}, {self.name} needs a `preprocess` that turns a text into a tensor")
        if need.task not in LANGUAGE_TASKS:
            return Classifier(module, preprocess, warnings, classes=None if classes is None else _in_order(classes))
        start, window = (self._attribute(module, name) for name in ("start_token", "window"))
        if not isinstance(start, int):
            raise BadInput(f"For {need.task}, {self.name} needs a `start_token`: the id that begins a document")
        return LanguageModel(module, preprocess, warnings, start_token=start, longest=window)

    def _channels(self, module: nn.Module) -> int | None:
        return getattr(_first_layer(module), "in_channels", None)

    def _attribute(self, module: nn.Module, name: str) -> Any:
        return getattr(self.code.module(self.name.partition(":")[0]), name, getattr(module, name, None))

    def _carried(self, module: nn.Module, name: str) -> Any:
        value = self._attribute(module, name)
        # A count of classes, or a layer that `forward` runs itself, merely shares the name.
        return None if isinstance(value, int) or any(value is layer for layer in module.children()) else value

    def _random_layers(self, module: nn.Module) -> list[str]:
        """The weights that come out otherwise under another seed."""
        if not (has_drawn_since_seed(0) or self.code.drew_on_import):
            return []
        other = dict(self.build(None, seed=1).named_parameters())
        made_on_import = [name for name, weight in module.named_parameters() if weight is other[name]]
        if made_on_import and self.code.drew_on_import:
            return [f"perhaps {name}" for name in made_on_import]
        return [
            name
            for name, weight in module.named_parameters()
            if nn.parameter.is_lazy(weight) or not torch.allclose(weight, other[name], 0, 0, equal_nan=True)
        ]


def _for_images(own: Any, channels: int | None) -> Any:
    if own is None:
        return partial(to_unit_tensor, channels=channels)
    # Most collections of colour photographs hold a few grey or CMYK ones.
    return (lambda image: own(in_mode(image, "RGB"))) if channels == 3 else own


def _first_layer(module: nn.Module) -> nn.Module | None:
    return next((layer for layer in module.modules() if list(layer.parameters(recurse=False))), None)


def _in_order(classes: Any) -> list[str]:
    """The names in a list, or in a mapping between names and indices."""
    if isinstance(classes, set | frozenset):
        raise UserCodeFailed("`classes` is a set, which has no order; make it a list")
    if isinstance(classes, dict):
        names = classes if all(isinstance(key, int) for key in classes) else {i: name for name, i in classes.items()}
        classes = [names[index] for index in range(len(names))]
    return list(map(str, classes))
