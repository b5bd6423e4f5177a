"""`torchvision:NAME`"""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn
from torchvision import models
from torchvision.models.vision_transformer import interpolate_embeddings

from muster.wire.base import suggestion
from muster.wire.kinds.analyze import InputSpec
from muster.wire.specs import Capability
from muster_workers.base.failures import BadInput, blame
from muster_workers.data.images.decoding import in_mode
from muster_workers.models.checkpoints.expected import some_of
from muster_workers.models.pytorch.backend import OF_WHOLE_IMAGES, LoadRequest, TorchBackend
from muster_workers.models.pytorch.casting import cast
from muster_workers.models.pytorch.classifier import LoadedClassifier
from muster_workers.models.pytorch.detection import LoadedDetector
from muster_workers.models.pytorch.images import Preprocessing, describe_preprocessing, require_size
from muster_workers.models.pytorch.loaded import LoadedModel


class Torchvision(TorchBackend):
    def resolve_revision(self, *, with_weights: bool) -> str:
        if self.name not in models.list_models():
            raise BadInput(f"torchvision has no model {self.name!r}{suggestion(self.name, models.list_models())}")
        published = models.get_model_weights(self.name).__members__
        revision = self.params.revision or "DEFAULT"
        if revision not in published:
            raise BadInput(f"{self.name} has no weights {revision!r}{suggestion(revision, published)}")
        return str(published[revision].name)

    def build(self, revision: str | None, dtype: torch.dtype | None = None) -> nn.Module:
        arguments: dict[str, Any] = {"weights": None}
        if self.name in models.list_models(models.detection) + models.list_models(models.segmentation):
            arguments["weights_backbone"] = None  # Otherwise these models would download their backbone's weights.
        # torchvision itself sets these arguments when it loads the published weights.
        if self.name in ("googlenet", "inception_v3"):
            arguments |= {"init_weights": False, "transform_input": True, "aux_logits": self.name != "googlenet"}
        if self.name.startswith("vit_"):
            arguments["image_size"] = self._published(revision).meta["min_size"][0]
        module: nn.Module = models.get_model(self.name, **arguments | self.params.model_args)
        if dtype:
            cast(module, dtype)
        return module

    def example_inputs(self, module: nn.Module, batch_size: int, sequence_length: int) -> list[InputSpec]:
        transforms = self._published(self.resolve_revision(with_weights=False)).transforms()
        crop = list(getattr(transforms, "crop_size", None) or [224])
        size = [module.image_size] * 2 if isinstance(module, models.VisionTransformer) else (crop * 2)[:2]
        frames = [16] if self.name in models.list_models(models.video) else []
        images = 2 if self.name in models.list_models(models.optical_flow) else 1
        return [InputSpec(shape=[batch_size, 3, *frames, *size])] * images

    def load(self, request: LoadRequest) -> LoadedModel:
        if self.name in models.list_models(models.detection):
            self.require_one_of([Capability.DETECT_OBJECTS], request, "finds objects in images")
        else:
            self.require_one_of(OF_WHOLE_IMAGES, request, "takes images and gives classes or features")
        published = self._published(request.revision)
        if request.checkpoint:
            module = self.restore(request.revision, request.checkpoint, None)
        else:
            with blame(BadInput, f"Cannot load the published weights of {self.name} from {published.url}"):
                # torch.hub has no lock, so every rank would fetch them.
                self.inputs.once_on_node(
                    published.url, lambda: published.get_state_dict(progress=False, check_hash=True)
                )
                module = models.get_model(self.name, weights=published, progress=False, **self.params.model_args)
        if request.image_size and isinstance(module, models.VisionTransformer):
            _resize_positions(module, request.image_size)
        preprocessing, classes = (
            self._preprocessing(published, request.image_size),
            published.meta.get("categories", []),
        )
        require_size(self.params.model, module, preprocessing, request.image_size)
        same_head = self.params.model_args.get("num_classes", len(classes)) == len(classes)
        if request.capability is Capability.EMBED_IMAGES:
            self._remove_head(module)
            preprocessing.description["features"] = "before the head"
        return (LoadedDetector if request.capability is Capability.DETECT_OBJECTS else LoadedClassifier)(
            module,
            preprocessing.transform,
            [] if request.checkpoint else self._default_weights(published),
            classes=classes if same_head else None,
            preprocessing=preprocessing.description,
        )

    def _remove_head(self, module: nn.Module) -> None:
        linear = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)]
        if not linear:
            raise BadInput(f"{self.params.model} has no linear head, so it has no features before one")
        module.set_submodule(linear[-1], nn.Identity())

    def _preprocessing(self, published: Any, size: int | None) -> Preprocessing:
        """Return the published preprocessing. At another size, the crop keeps its share of the image."""
        transforms, record = published.transforms(), describe_preprocessing("torchvision", "RGB", None)
        if len(getattr(transforms, "crop_size", ())) == 1:  # Only an image classifier's transforms have one crop size.
            if size:
                resize = round(size * transforms.resize_size[0] / transforms.crop_size[0])
                transforms = published.transforms(crop_size=size, resize_size=resize)
            steps = {"resize": transforms.resize_size[0], "interpolation": transforms.interpolation.value}
            record = describe_preprocessing(
                "torchvision", "RGB", transforms.crop_size, **steps, mean=transforms.mean, std=transforms.std
            )
        return Preprocessing(lambda image: transforms(in_mode(image, "RGB")), record)

    def _default_weights(self, published: Any) -> list[str]:
        """Return a warning if the params leave torchvision to choose among several published weights."""
        others = [each.name for each in type(published) if each is not published]
        if self.params.revision or not others:
            return []
        return [
            f"The weights are torchvision's default, {published.name}; to use {some_of(others)}, give it as `revision`"
        ]

    def _published(self, revision: str | None) -> Any:
        return models.get_model_weights(self.name)[revision]


def _resize_positions(module: Any, size: int) -> None:
    """Interpolate a vision transformer's position embeddings, as torchvision does to fine-tune at another size."""
    name = "encoder.pos_embedding"
    resized = interpolate_embeddings(size, module.patch_size, OrderedDict({name: module.get_parameter(name).detach()}))
    module.encoder.pos_embedding, module.image_size = nn.Parameter(resized[name]), size
