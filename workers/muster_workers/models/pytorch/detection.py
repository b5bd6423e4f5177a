"""Runs an object detector. By default it follows torchvision's convention, which needs no padding from its caller."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from muster_workers.base.iterators import prefetched
from muster_workers.models.capabilities import Detections, Prepared
from muster_workers.models.pytorch.loaded import LoadedModel, described
from muster_workers.models.pytorch.runner import Runner

_MOST_VALUES_IN_A_BATCH = 2**25  # That is about ten of DETR's images.
_FIELDS = ("boxes", "scores", "labels")


class Picture(NamedTuple):
    """One image, as the model takes it."""

    tensors: Mapping[str, torch.Tensor]
    size: tuple[int, int]
    """Its own width and height, before any resizing."""

    @property
    def pixels(self) -> torch.Tensor:
        return self.tensors["pixel_values"]


@dataclass(kw_only=True)
class LoadedDetector(LoadedModel):
    classes: list[str] | None

    def encode(self, image: Image.Image) -> Picture:
        return Picture({"pixel_values": torch.as_tensor(self.preprocess(image))}, image.size)

    def detect(self, batch: Sequence[Picture]) -> list[Mapping[str, torch.Tensor]]:
        """Return the `boxes`, `scores` and `labels` of images that all have the same shape."""
        found = self.module([self.on_device(each.pixels) for each in batch])
        if not isinstance(found, list | tuple) or not all(_is_detection(each) for each in found):
            raise ValueError(f"a detector must give a dict of {_FIELDS} for each image, not {described(found)}")
        return [own | {"boxes": _unscaled(own["boxes"], each)} for own, each in zip(found, batch, strict=True)]


class DetectorRunner(Runner[LoadedDetector]):
    @property
    def classes(self) -> list[str] | None:
        return self._loaded.classes

    def encode(self, item: Image.Image) -> Picture:
        return self._loaded.encode(item)

    def detect(self, samples: Iterable[Prepared]) -> Iterator[tuple[Prepared, Detections]]:
        for batch in prefetched(self._batches(samples), 1):
            with self.running(batch[0].name):
                found = [
                    Detections(*(own[name].cpu().double().numpy() for name in _FIELDS))
                    for own in self._loaded.detect([each.value for each in batch])
                ]
            for sample, own in zip(batch, found, strict=True):
                if not (np.isfinite(own.boxes).all() and np.isfinite(own.scores).all()):
                    self._refuse_non_finite(sample.name)
                yield sample._replace(value=None), own

    def _batches(self, samples: Iterable[Prepared]) -> Iterator[list[Prepared]]:
        """Yield runs of one shape, since padding changes what a detector finds. One image keeps a CPU busy."""
        most, batch = 1 if self._loaded.device.type == "cpu" else self._options.batch_size, list[Prepared]()
        for sample in samples:
            pixels = sample.value.pixels
            is_full = len(batch) == most or len(batch) * pixels.numel() > _MOST_VALUES_IN_A_BATCH
            if batch and (is_full or batch[0].value.pixels.shape != pixels.shape):
                yield batch
                batch = []
            batch.append(sample)
        if batch:
            yield batch


def _is_detection(output: Any) -> bool:
    return isinstance(output, dict) and all(name in output for name in _FIELDS)


def _unscaled(boxes: torch.Tensor, picture: Picture) -> torch.Tensor:
    """Undo any resizing by a user's `preprocess`."""
    (width, height), (rows, columns) = picture.size, picture.pixels.shape[-2:]
    return boxes.cpu().double() * torch.tensor([width / columns, height / rows] * 2, dtype=torch.float64)
