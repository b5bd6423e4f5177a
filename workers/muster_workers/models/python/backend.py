"""`python:MODULE:FACTORY`, a function in the user's own code that returns an `nn.Module`."""

from typing import Any

import torch
from PIL import Image
from torch import nn
from torch.ao.nn import quantized
from torch.ao.nn.quantized.dynamic.modules.rnn import RNNBase as _QuantizedRnn
from torch.nn.utils.parametrize import is_parametrized

from muster.wire.kinds.analyze import InputSpec
from muster.wire.specs import Capability
from muster_workers.base.failures import BadInput, UserCodeFailed, blame
from muster_workers.data.images.decoding import in_mode
from muster_workers.models.checkpoints.expected import some_of
from muster_workers.models.pytorch.backend import OF_IMAGES, LoadRequest, TorchBackend
from muster_workers.models.pytorch.casting import cast, compute_dtype
from muster_workers.models.pytorch.class_names import two_or_more
from muster_workers.models.pytorch.classifier import LoadedClassifier
from muster_workers.models.pytorch.detection import LoadedDetector
from muster_workers.models.pytorch.embedding import LoadedTextEmbedder
from muster_workers.models.pytorch.images import Preprocessing, describe_preprocessing, require_size, unit_preprocessing
from muster_workers.models.pytorch.language import LoadedLanguageModel
from muster_workers.models.pytorch.loaded import LoadedModel
from muster_workers.models.pytorch.state import held_tensors, tensor_bytes
from muster_workers.models.user_code import has_drawn_since_seed, seed_all

_ONLY_OF_TRANSFORMERS = (Capability.EXTRACT_ANSWERS, Capability.CLASSIFY_TOKENS, Capability.TRANSCRIBE)


class Factory(TorchBackend):
    failure = UserCodeFailed
    is_built_by_user_code = True
    places_layers = True
    input_caveat = "from the first layer"

    def resolve_revision(self, *, with_weights: bool) -> str:
        self.code.function(self.name)  # Import it now, outside any device context.
        return self.code.sha256

    def build(self, revision: str | None, dtype: torch.dtype | None = None, seed: int = 0) -> nn.Module:
        function = self.code.function(self.name)
        seed_all(seed)  # All ranks must build the same model.
        with blame(UserCodeFailed, f"{self.name} raised"):
            module = function(**self.params.model_args)
        if not isinstance(module, nn.Module):
            raise UserCodeFailed(f"{self.name} must return a torch.nn.Module, not {type(module).__name__}")
        if dtype:
            cast(module, dtype)
        return module

    def declared_context(self, module: nn.Module) -> int | None:
        # Without a `start_token`, `window` may well be that of local attention or of a Fourier transform.
        start, window = (self._attribute(module, name) for name in ("start_token", "window"))
        return window if isinstance(start, int) and isinstance(window, int) else None

    def example_inputs(self, module: nn.Module, batch_size: int, sequence_length: int) -> list[InputSpec]:
        match _first_layer(module):
            case nn.Linear(in_features=width) | quantized.Linear(in_features=width) if width:
                return [InputSpec(shape=[batch_size, width])]
            case nn.Conv2d(in_channels=channels) | quantized.Conv2d(in_channels=channels) if channels:
                return [InputSpec(shape=[batch_size, channels, 224, 224])]
            case nn.Conv1d(in_channels=channels) | quantized.Conv1d(in_channels=channels) if channels:
                return [InputSpec(shape=[batch_size, channels, sequence_length])]
            case nn.Embedding() | quantized.Embedding():
                return [InputSpec(shape=[batch_size, sequence_length], dtype="int64")]
            case (
                nn.RNNBase(input_size=width)
                | _QuantizedRnn(input_size=width)
                | nn.MultiheadAttention(embed_dim=width) as layer
            ):
                steps = [batch_size, sequence_length] if layer.batch_first else [sequence_length, batch_size]
                return [InputSpec(shape=[*steps, width])]
        raise BadInput(f"Cannot tell what {self.name} takes from its first layer; give `inputs`")

    def load(self, request: LoadRequest) -> LoadedModel:
        module, warnings = self.build(request.revision), []
        if request.checkpoint:
            request.checkpoint.load_into(module)
        elif random_layers := self._random_layers(module):
            warnings.append(
                f"{self.name} leaves {some_of(random_layers)} randomly initialised (here with seed 0), "
                "so these scores are those of an untrained model; give `weights`"
            )
        return self._for_task(module, request, warnings)

    def _for_task(self, module: nn.Module, request: LoadRequest, warnings: list[str]) -> LoadedModel:
        preprocess, classes = (
            self._optional_attribute(module, "preprocess"),
            self._optional_attribute(module, "classes"),
        )
        record: dict[str, Any] = {}
        if request.capability in _ONLY_OF_TRANSFORMERS:
            raise BadInput(f"{request.purpose} needs an hf: model, which may bring its own code and `weights`")
        if request.capability in OF_IMAGES:
            preprocess, record = self._for_images(module, preprocess, request.image_size)
        if request.capability is Capability.TORCH_MODULE:
            return LoadedModel(module, preprocess, warnings)
        if preprocess is None:
            raise BadInput(f"For {request.purpose}, {self.name} needs a `preprocess` that turns a text into a tensor")
        if request.capability is Capability.EMBED_TEXTS:
            return LoadedTextEmbedder(module, preprocess, warnings)
        if request.capability is Capability.DETECT_OBJECTS:
            names = None if classes is None else _in_order(classes)
            return LoadedDetector(module, preprocess, warnings, classes=names, preprocessing=record)
        if request.capability not in (Capability.LOG_LIKELIHOOD, Capability.GENERATE):
            names = None if classes is None else two_or_more(_in_order(classes))
            return LoadedClassifier(module, preprocess, warnings, classes=names, preprocessing=record)
        start, window = (self._attribute(module, name) for name in ("start_token", "window"))
        if not isinstance(start, int):
            raise BadInput(f"For {request.purpose}, {self.name} needs a `start_token`: the id that begins a document")
        decode, end = self._optional_attribute(module, "decode"), self._attribute(module, "end_token")
        if request.capability is Capability.GENERATE and not callable(decode):
            raise BadInput(f"For {request.purpose}, {self.name} needs a `decode` that turns a list of ids into a text")
        ends = {end if isinstance(end, int) else start}
        return LoadedLanguageModel(
            module, preprocess, warnings, start_token=start, longest=window, end_tokens=ends, detokenize=decode
        )

    def _for_images(self, module: nn.Module, own: Any, size: int | None) -> Preprocessing:
        channels = self._channels(module)
        if own is None:
            preprocessing = unit_preprocessing(channels, size)
            require_size(self.params.model, module, preprocessing, size, compute_dtype(module) or torch.float32)
            return preprocessing
        if size:
            raise BadInput(
                f"{self.params.model} has its own `preprocess`, which `task_args.image_size` cannot change; "
                "leave that out, and resize in `preprocess`"
            )
        if channels == 4:
            return Preprocessing(own, describe_preprocessing("user", None, None))
        if channels != 3:
            return Preprocessing(lambda image: own(_opaque(image)), describe_preprocessing("user", None, None))
        # Most collections of colour photographs hold a few grey or CMYK ones.
        return Preprocessing(lambda image: own(in_mode(image, "RGB")), describe_preprocessing("user", "RGB", None))

    def _channels(self, module: nn.Module) -> int | None:
        return getattr(_first_layer(module), "in_channels", None)

    def _attribute(self, module: nn.Module, name: str) -> Any:
        return getattr(self.code.module(self.name.partition(":")[0]), name, getattr(module, name, None))

    def _optional_attribute(self, module: nn.Module, name: str) -> Any:
        value = self._attribute(module, name)
        # A count of classes, or a layer that `forward` runs itself, merely shares the name.
        return None if isinstance(value, int) or any(value is layer for layer in module.children()) else value

    def _random_layers(self, module: nn.Module) -> list[str]:
        """Return the names of the weights that differ when the model is built with another seed."""
        if not (has_drawn_since_seed(0) or self.code.drew_on_import):
            return []
        weights, other = held_tensors(module), held_tensors(self.build(None, seed=1))
        made_on_import = [name for name, weight in module.named_parameters() if weight is other.get(name)]
        if made_on_import and self.code.drew_on_import:
            return [f"perhaps {name}" for name in made_on_import]
        return [
            name
            for name, weight in weights.items()
            if nn.parameter.is_lazy(weight) or name not in other or tensor_bytes(weight) != tensor_bytes(other[name])
        ]


def _opaque(image: Image.Image) -> Image.Image:
    """Return the image on white, since a plain `convert` in the user's code would show what transparency hides."""
    return in_mode(image, "L" if image.mode in ("L", "LA") else "RGB") if image.has_transparency_data else image


def _first_layer(module: nn.Module) -> nn.Module | None:
    def has_weights(layer: nn.Module) -> bool:
        is_packed = isinstance(
            layer, quantized.Linear | quantized.Conv1d | quantized.Conv2d | quantized.Embedding | _QuantizedRnn
        )
        return is_packed or is_parametrized(layer) or bool(list(layer.parameters(recurse=False)))

    return next(filter(has_weights, module.modules()), None)


def _in_order(classes: Any) -> list[str]:
    """Return the class names in order, from a list or from a mapping between names and indices."""
    if isinstance(classes, set | frozenset):
        raise UserCodeFailed("`classes` is a set, which has no order; make it a list")
    if isinstance(classes, dict):
        names = classes if all(isinstance(key, int) for key in classes) else {i: name for name, i in classes.items()}
        classes = [names[index] for index in range(len(names))]
    return list(map(str, classes))
