"""Hugging Face object detectors, whose image processor also turns their outputs into boxes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from muster_workers.data.images.decoding import in_mode
from muster_workers.models.hf.heads import class_names
from muster_workers.models.pytorch.detection import LoadedDetector, Picture
from muster_workers.models.pytorch.images import describe_preprocessing


def detector(module: Any, processor: Any) -> LoadedDetector:
    sides = {name: side for name, side in dict(getattr(processor, "size", None) or {}).items() if side}
    record = describe_preprocessing("transformers", "RGB", None, resize=sides, processor=type(processor).__name__)
    return _Detector(module, processor, classes=class_names(module), preprocessing=record)


@dataclass(kw_only=True)
class _Detector(LoadedDetector):
    def encode(self, image: Image.Image) -> Picture:
        made = self.preprocess(in_mode(image, "RGB"), return_tensors="pt")
        return Picture({name: made[name][0] for name in ("pixel_values", "pixel_mask") if name in made}, image.size)

    def detect(self, batch: Sequence[Picture]) -> list[Mapping[str, torch.Tensor]]:
        inputs = {name: torch.stack([each.tensors[name] for each in batch]) for name in batch[0].tensors}
        output = self.module(**{name: self.on_device(each) for name, each in inputs.items()})
        output.logits, output.pred_boxes = output.logits.cpu().float(), output.pred_boxes.cpu().float()
        heights_and_widths = [each.size[::-1] for each in batch]
        # Its threshold would drop a NaN without a word.
        if not output.logits.isfinite().all():
            raise ValueError("it gives NaN or infinite logits; check its weights and `dtype`")
        return list(self.preprocess.post_process_object_detection(output, 0, heights_and_widths))
