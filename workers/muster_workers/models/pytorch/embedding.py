"""Runs a model that gives each text or image a vector."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from muster_workers.models.capabilities import Embedded, Prepared, Similarity
from muster_workers.models.pytorch.batches import Batch, BatchRunner, E
from muster_workers.models.pytorch.encoder import Encoded, LoadedEncoder


@dataclass(kw_only=True)
class LoadedTextEmbedder(LoadedEncoder):
    similarity: Similarity = "cosine"
    prefixes: Mapping[str, str] = field(default_factory=dict)
    """By use."""

    def encode_all(self, texts: Sequence[str], prefix: str) -> list[Encoded]:
        return [self.encode(prefix + text) for text in texts]


class _EmbedderRunner(BatchRunner[E]):
    def _embedded(self, batch: Batch, outputs: torch.Tensor) -> Embedded:
        self._require_finite(batch, vectors := outputs.float())
        return Embedded(batch.samples, vectors.numpy(), batch.truncated)


class ImageEmbedderRunner(_EmbedderRunner[LoadedEncoder]):
    def embed(self, samples: Iterable[Prepared]) -> Iterator[Embedded]:
        return (self._embedded(*each) for each in self._of_images(samples))


class TextEmbedderRunner(_EmbedderRunner[LoadedTextEmbedder]):
    @property
    def similarity(self) -> Similarity:
        return self._loaded.similarity

    def prefix_for(self, use: str, given: str | None) -> str:
        return self._loaded.prefixes.get(use, "") if given is None else given

    def embed(self, samples: Iterable[Prepared], prefix: str) -> Iterator[Embedded]:
        if not (texts := list(samples)):
            return
        with self.running(texts[0].name):
            encoded = self._loaded.encode_all([each.value for each in texts], prefix)
        ready = (Prepared(each.number, each.name, value) for each, value in zip(texts, encoded, strict=True))
        yield from (self._embedded(*each) for each in self._of_texts(ready))
