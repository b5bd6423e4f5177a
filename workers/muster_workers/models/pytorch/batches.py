"""Runs an encoder on batches, while other threads and the accelerator work ahead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

import torch
from PIL import Image

from muster_workers.base.iterators import batched, mapped, prefetched
from muster_workers.models.capabilities import Prepared
from muster_workers.models.pytorch.encoder import Encoded, LoadedEncoder
from muster_workers.models.pytorch.runner import Runner

_BATCHES_AHEAD = 2
_COLLATING_THREADS = 3  # One thread copies images more slowly than a GPU takes them.

E = TypeVar("E", bound=LoadedEncoder)


class Batch(NamedTuple):
    samples: list[Prepared]
    """The samples without their values, which `inputs` holds."""
    truncated: list[bool]
    inputs: Any


class BatchRunner(Runner[E]):
    def encode(self, item: Image.Image | str | tuple[str, str]) -> Encoded:
        return self._loaded.encode(item)

    def _of_images(self, samples: Iterable[Prepared]) -> Iterator[tuple[Batch, torch.Tensor]]:
        """Yield each batch with its outputs, while other threads decode and stack the next batches."""
        if self._loaded.device.type == "cpu":
            collated = self._batches(samples)
        else:
            groups = batched(samples, self._options.batch_size)
            collated = mapped(self._collated, groups, _COLLATING_THREADS, ahead=_COLLATING_THREADS - 1)
        with closing(prefetched(collated, _BATCHES_AHEAD)) as batches:
            yield from self._outputs(batches)

    def _of_texts(self, samples: Iterable[Prepared]) -> Iterator[tuple[Batch, torch.Tensor]]:
        """Yield each batch with its outputs. Texts of similar length share a batch, to save padding."""
        return self._outputs(self._batches(sorted(samples, key=lambda each: -each.value.length)))

    def _batches(self, samples: Iterable[Prepared]) -> Iterator[Batch]:
        return map(self._collated, batched(samples, self._options.batch_size))

    def _collated(self, batch: list[Prepared]) -> Batch:
        with self.running(batch[0].name):
            inputs = self._loaded.collate([each.value for each in batch])
        return Batch([each._replace(value=None) for each in batch], [each.value.truncated for each in batch], inputs)

    def _outputs(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, torch.Tensor]]:
        """Yield each batch's outputs. An accelerator gets the next batch first, so that it does not wait for Python."""
        queued = deque[tuple[Batch, Callable[[], torch.Tensor]]]()
        for batch in batches:
            with self.running(batch.samples[0].name):
                queued.append((batch, self._loaded.fetch(self._loaded.outputs(batch.inputs))))
            if len(queued) > 1 or self._loaded.device.type == "cpu":
                yield self._arrived(*queued.popleft())
        if queued:
            yield self._arrived(*queued.popleft())

    def _arrived(self, batch: Batch, outputs: Callable[[], torch.Tensor]) -> tuple[Batch, torch.Tensor]:
        with self.running(batch.samples[0].name):
            return batch, outputs()

    def _require_finite(self, batch: Batch, rows: torch.Tensor) -> None:
        for row in (~rows.isfinite().all(dim=1)).nonzero()[:1]:
            self._refuse_non_finite(batch.samples[row].name)
