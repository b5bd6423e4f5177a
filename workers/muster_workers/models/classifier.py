"""A model that is ready to score samples."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn


class Prepared(NamedTuple):
    """One sample, as the model takes it."""

    value: Any
    length: int = 0
    """Of a text, in tokens."""
    truncated: bool = False


@dataclass
class Classifier:
    module: nn.Module
    preprocess: Callable[[Any], Any]
    """From a PIL image or a text to a tensor."""
    classes: list[str] | None
    warnings: list[str] = field(default_factory=list)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    dtype: torch.dtype = torch.float32

    def move(self, device: torch.device, dtype: torch.dtype) -> None:
        self.module.eval().to(device=device, dtype=dtype)
        self.device, self.dtype = device, dtype

    def prepare(self, sample: Any) -> Prepared:
        return Prepared(torch.as_tensor(self.preprocess(sample)))

    def logits(self, batch: Sequence[Prepared]) -> torch.Tensor:
        """A row for each sample. Samples of different shapes cannot be stacked, so each shape runs apart."""
        places_by_shape = defaultdict(list)
        for place, sample in enumerate(batch):
            places_by_shape[sample.value.shape].append(place)
        rows: dict[int, torch.Tensor] = {}
        for places in places_by_shape.values():
            stacked = self.on_device(torch.stack([batch[place].value for place in places]))
            rows.update(zip(places, logits_in(self.module(stacked), len(places)), strict=True))
        return torch.stack([rows[place] for place in range(len(batch))])

    def on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)


def logits_in(output: Any, samples: int) -> torch.Tensor:
    if isinstance(output, dict) and "logits" in output:
        output = output["logits"]
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, torch.Tensor) or output.ndim != 2 or len(output) != samples or output.size(1) < 2:
        found = f"shape {tuple(output.shape)}" if isinstance(output, torch.Tensor) else type(output).__name__
        raise ValueError(f"a classifier must give logits of shape ({samples}, 2 or more classes), not {found}")
    return output
