"""Runs a classifier on batches."""

from collections.abc import Iterable, Iterator

import torch

from muster_workers.models.capabilities import Classified, Prepared
from muster_workers.models.pytorch.batches import Batch, BatchRunner
from muster_workers.models.pytorch.classifier import LoadedClassifier


class _ClassifierRunner(BatchRunner[LoadedClassifier]):
    @property
    def classes(self) -> list[str] | None:
        return self._loaded.classes

    def _classified(self, batch: Batch, outputs: torch.Tensor) -> Classified:
        with self.running(batch.samples[0].name):
            logits, from_probabilities = self._loaded.logits(batch.inputs, outputs)
        self._require_finite(batch, logits)
        return Classified(batch.samples, logits.numpy(), batch.truncated, from_probabilities)


class ImageClassifierRunner(_ClassifierRunner):
    def classify(self, samples: Iterable[Prepared]) -> Iterator[Classified]:
        return (self._classified(*each) for each in self._of_images(samples))


class TextClassifierRunner(_ClassifierRunner):
    def classify(self, samples: Iterable[Prepared]) -> Iterator[Classified]:
        return (self._classified(*each) for each in self._of_texts(samples))
