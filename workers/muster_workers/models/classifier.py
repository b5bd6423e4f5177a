"""A model that gives each sample a logit for each class."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from muster_workers.models.loaded import Loaded, described, logits_in


class Prepared(NamedTuple):
    """One sample, as the model takes it."""

    value: Any
    length: int = 0
    """Of a text, in tokens."""
    truncated: bool = False


@dataclass(kw_only=True)
class Classifier(Loaded):
    classes: list[str] | None
    _channels_last: bool = False

    def move(self, devices: list[torch.device], dtype: torch.dtype) -> None:
        super().move(devices, dtype)
        self._lay_out(channels_last=True)

    def prepare(self, sample: Any) -> Prepared:
        """From a PIL image, a text, or a pair of texts."""
        return Prepared(torch.as_tensor(self.preprocess(sample)))

    def collate(self, batch: Sequence[Prepared]) -> Any:
        """Samples of different shapes cannot be stacked, so each shape runs apart."""
        places_by_shape = defaultdict(list)
        for place, sample in enumerate(batch):
            places_by_shape[sample.value.shape].append(place)
        return [
            (places, self.staged(torch.stack([batch[place].value for place in places])))
            for places in places_by_shape.values()
        ]

    def logits(self, collated: Any) -> torch.Tensor:
        """A row for each sample."""
        rows = torch.cat([checked(self._forward(self.on_device(stacked)), len(places)) for places, stacked in collated])
        order = [place for places, _ in collated for place in places]
        return rows[torch.tensor(order).argsort()] if len(collated) > 1 else rows

    def _forward(self, inputs: torch.Tensor) -> Any:
        if self._channels_last and inputs.ndim == 4:
            try:
                return self.module(inputs.contiguous(memory_format=torch.channels_last))
            except RuntimeError as error:
                if "view size is not compatible" not in str(error):
                    raise
                with torch.inference_mode(False):
                    self._lay_out(channels_last=False)  # its code counts on the usual layout
        return self.module(inputs)

    def _lay_out(self, *, channels_last: bool) -> None:
        """Convolutions run faster with channels last."""
        layers = [
            layer
            for layer in self.module.modules()
            if type(layer) is not nn.LazyConv2d and isinstance(layer, nn.Conv2d)
        ]
        for layer in layers:
            layer.weight.data = layer.weight.data.clone(
                memory_format=torch.channels_last if channels_last else torch.contiguous_format
            )
        self._channels_last = channels_last and bool(layers)


def checked(output: Any, samples: int) -> torch.Tensor:
    logits = logits_in(output)
    if not isinstance(logits, torch.Tensor) or logits.ndim != 2 or len(logits) != samples or logits.size(1) < 2:
        raise ValueError(
            f"a classifier must give logits of shape ({samples}, 2 or more classes), not {described(logits)}"
        )
    return logits
