"""A model that gives each sample one row of numbers, such as its logits or its embedding."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from muster_workers.models.pytorch.loaded import LoadedModel, described, logits_in


class Encoded(NamedTuple):
    """One sample, as the model takes it."""

    value: Any
    length: int = 0
    """A text's length in tokens."""
    truncated: bool = False


@dataclass(kw_only=True)
class LoadedEncoder(LoadedModel):
    call: Callable[[Any, Any], Any] = lambda module, inputs: module(inputs)
    """Runs the module on a batch."""
    _channels_last: bool = False

    def move(self, devices: list[torch.device], dtype: torch.dtype) -> None:
        super().move(devices, dtype)
        self._set_memory_format(channels_last=True)

    def encode(self, sample: Any) -> Encoded:
        """Preprocess a PIL image, a text, or a pair of texts."""
        return Encoded(torch.as_tensor(self.preprocess(sample)))

    def collate(self, batch: Sequence[Encoded]) -> Any:
        """Return (indices, stacked tensor) for each shape in the batch, since different shapes cannot be stacked."""
        indices_by_shape = defaultdict(list)
        for index, sample in enumerate(batch):
            indices_by_shape[sample.value.shape].append(index)
        return [
            (indices, self.pinned(torch.stack([batch[index].value for index in indices])))
            for indices in indices_by_shape.values()
        ]

    def outputs(self, collated: Any) -> torch.Tensor:
        """Return the model's own output, with a row for each sample."""
        rows = torch.cat(
            [checked(self._forward(self.on_device(stacked)), len(indices)) for indices, stacked in collated]
        )
        order = [index for indices, _ in collated for index in indices]
        return rows[torch.tensor(order).argsort()] if len(collated) > 1 else rows

    def _forward(self, inputs: torch.Tensor) -> Any:
        if self._channels_last and inputs.ndim == 4:
            try:
                return self.call(self.module, inputs.contiguous(memory_format=torch.channels_last))
            except RuntimeError as error:
                if "view size is not compatible" not in str(error):
                    raise
                with torch.inference_mode(False):
                    self._set_memory_format(channels_last=False)  # The model's code needs the contiguous layout.
        return self.call(self.module, inputs)

    def _set_memory_format(self, *, channels_last: bool) -> None:
        """Set the memory format of the convolutions' weights. They run faster with channels last."""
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
    """Return the output with the shape (samples, values). A head may lack the second axis, or end in axes of one."""
    values = logits_in(getattr(output, "logits", output))
    # `squeeze()` also drops a batch axis of one.
    if isinstance(values, torch.Tensor) and samples == 1 and values.ndim < 2:
        return values.reshape(1, -1)
    if not isinstance(values, torch.Tensor) or values.shape[:1] != (samples,) or values.shape[2:].numel() != 1:
        raise ValueError(f"it must give a row of logits or features for each of {samples}, not {described(values)}")
    return values.reshape(samples, -1)
