"""`timm:NAME`"""

from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config
from timm.models import get_pretrained_cfg, split_model_name_tag
from torch import nn

from muster.wire.base import suggestion
from muster.wire.kinds.analyze import InputSpec
from muster.wire.specs import Capability
from muster_workers.base.failures import BadInput, ServiceUnavailable, blame
from muster_workers.hub.files import NoSuchFile, hub_file
from muster_workers.models.checkpoints.checkpoint import Checkpoint
from muster_workers.models.checkpoints.expected import refuse_random_layers, some_of
from muster_workers.models.pytorch.backend import OF_WHOLE_IMAGES, LoadRequest, TorchBackend
from muster_workers.models.pytorch.casting import cast
from muster_workers.models.pytorch.classifier import LoadedClassifier
from muster_workers.models.pytorch.images import require_size
from muster_workers.models.timm import preprocessing as timm_preprocessing


class Timm(TorchBackend):
    def resolve_revision(self, *, with_weights: bool) -> str | None:
        known = timm.list_pretrained() if split_model_name_tag(self.name)[1] else timm.list_models()
        if self.name not in known:
            raise BadInput(f"timm has no model {self.name!r}{suggestion(self.name, known)}")
        file = self._weights_file(self.params.revision) if with_weights else None
        return file.parent.name if file else None

    def build(self, revision: str | None, dtype: torch.dtype | None = None) -> nn.Module:
        module: nn.Module = self._create()
        if dtype:
            cast(module, dtype)
        return module

    def own_checkpoint(self, revision: str | None) -> Checkpoint | None:
        config = get_pretrained_cfg(self.name)
        file = self._weights_file(self.params.revision) if config and config.has_weights else None
        return Checkpoint((file,), self.params.model, self._default_tag()) if file else None

    def example_inputs(self, module: nn.Module, batch_size: int, sequence_length: int) -> list[InputSpec]:
        return [InputSpec(shape=[batch_size, *self._data_config(module)["input_size"]])]

    def load(self, request: LoadRequest) -> LoadedClassifier:
        self.require_one_of(OF_WHOLE_IMAGES, request, "takes images and gives classes or features")
        file = None if request.checkpoint else self._weights_file(request.revision)
        if request.checkpoint:
            module: Any = self.restore(request.revision, request.checkpoint, None)
        else:
            overlay = {"file": str(file), "custom_load": False} if file else None
            module = self._published(overlay, request.image_size)
            # timm would drop the published head.
            if module.num_classes not in (0, module.pretrained_cfg["num_classes"]):
                refuse_random_layers(self.params.model, [f"a head with {module.num_classes} classes"])
        if request.capability is Capability.CLASSIFY_IMAGES and not module.num_classes:
            raise BadInput(f"{self.params.model} has no head, so it gives features and no classes")
        if request.checkpoint and self._must_be_resized(request.image_size) and hasattr(module, "set_input_size"):
            module.set_input_size(img_size=(request.image_size, request.image_size))
        preprocessing = timm_preprocessing.preprocessing(
            self._data_config(module), module.pretrained_cfg, request.image_size
        )
        require_size(self.params.model, module, preprocessing, request.image_size)
        loaded = LoadedClassifier(
            module,
            preprocessing.transform,
            [] if request.checkpoint else list(self._default_tag()),
            classes=_classes(module),
            weight_files=[file] if file else [],
            preprocessing=preprocessing.description,
        )
        if request.capability is Capability.EMBED_IMAGES:
            loaded.call, loaded.preprocessing["features"] = _features, "before the head"
        return loaded

    def _published(self, overlay: dict[str, Any] | None, size: int | None) -> Any:
        if not self._must_be_resized(size):
            return self._create(pretrained=True, pretrained_cfg_overlay=overlay)
        # timm resamples the position embeddings as it loads them.
        with blame(BadInput, f"timm cannot fit the weights of {self.name} to `task_args.image_size` {size}"):
            return self._create(pretrained=True, pretrained_cfg_overlay=overlay, img_size=size)

    def _must_be_resized(self, size: int | None) -> bool:
        """Return whether the model is built for one size of image, and `size` is another."""
        card = get_pretrained_cfg(self.name)
        if not size or not card or not card.fixed_input_size:
            return False
        return self.params.model_args.get("img_size", list(card.input_size[1:])) not in (size, [size, size])

    def _default_tag(self) -> tuple[str, ...]:
        """Return a warning if the name leaves timm to choose among several published weights."""
        architecture, tag = split_model_name_tag(self.name)
        card, published = get_pretrained_cfg(self.name), timm.list_pretrained(f"{architecture}.*")
        if tag or not card or len(published) < 2:
            return ()
        chosen = f"{architecture}.{card.tag}"
        others = some_of([name for name in published if name != chosen])
        return (f"The weights are timm's default, {chosen}; to use another of {others}, name it in `model`",)

    def _create(self, **options: Any) -> Any:
        arguments: dict[str, Any] = self.params.model_args | options
        return timm.create_model(self.name, **arguments)

    def _weights_file(self, revision: str | None) -> Path | None:
        config = get_pretrained_cfg(self.name)
        if config is None or not config.has_weights:
            raise BadInput(f"timm has no published weights for {self.name}; give `weights`")
        if not config.hf_hub_id:
            return None
        if config.hf_hub_filename:
            return hub_file(config.hf_hub_id, config.hf_hub_filename, revision)
        try:
            return hub_file(config.hf_hub_id, "model.safetensors", revision)
        except (NoSuchFile, ServiceUnavailable):  # The cache may have the other file.
            return hub_file(config.hf_hub_id, "pytorch_model.bin", revision)

    def _data_config(self, module: nn.Module) -> dict[str, Any]:
        config: dict[str, Any] = resolve_model_data_config(module)
        channels, *size = config["input_size"]
        arguments: dict[str, Any] = self.params.model_args
        size = arguments.get("img_size", size)
        config["input_size"] = (
            arguments.get("in_chans", channels),
            *([size] * 2 if isinstance(size, int) else size),
        )
        if config["input_size"][0] != channels:
            config["mean"], config["std"] = ([sum(config[name]) / channels] for name in ("mean", "std"))
        return config


def _features(module: Any, images: torch.Tensor) -> Any:
    return module.forward_head(module.forward_features(images), pre_logits=True)


def _classes(module: Any) -> list[str] | None:
    subset = infer_imagenet_subset(module)
    if subset is None:
        return None
    info = ImageNetInfo(subset)
    return [info.index_to_description(index) for index in range(info.num_classes())]
