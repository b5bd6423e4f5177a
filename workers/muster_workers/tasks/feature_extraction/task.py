from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from muster.wire.specs import Capability
from muster.wire.task_params import TaskParams
from muster.wire.tasks.feature_extraction import FeatureArgs
from muster_workers.data.text import decoded
from muster_workers.interfaces.listing import Contents
from muster_workers.interfaces.samples import Sample, as_image, as_text
from muster_workers.interfaces.task import TRUNCATED, Predicted, Task
from muster_workers.models.capabilities import Embedded, ImageEmbedder, Prepared, TextEmbedder
from muster_workers.tasks.feature_extraction.listing import OF_IMAGES, FeatureLister


class FeatureExtraction(Task[TextEmbedder]):
    lister = FeatureLister
    args: FeatureArgs

    @classmethod
    def for_data(cls, params: TaskParams, contents: Contents) -> tuple[type[Task[Any]], Capability]:
        if contents.pinned.get(OF_IMAGES):
            return _ImageFeatures, Capability.EMBED_IMAGES
        return super().for_data(params, contents)

    def prepare(self, sample: Sample) -> str:
        cell = sample.cells["input"]
        return as_text(decoded(cell, self.params.encoding) if isinstance(cell, bytes) else cell)

    def predict(self, samples: Iterable[Prepared]) -> Iterator[Predicted]:
        return (_predicted(batch, self.args) for batch in self.model.embed(samples, self._prefix))

    def preprocessing(self) -> dict[str, Any]:
        return self.model.facts.preprocessing | {"prefix": self._prefix, "normalize": self.args.normalize}

    @property
    def _prefix(self) -> str:
        return self.model.prefix_for("any", self.args.prefix)


class _ImageFeatures(Task[ImageEmbedder]):
    prepares_slowly = True

    def prepare(self, sample: Sample) -> object:
        return self.model.encode(as_image(sample.cells["input"]))

    def predict(self, samples: Iterable[Prepared]) -> Iterator[Predicted]:
        return (_predicted(batch, self.args) for batch in self.model.embed(samples))

    def preprocessing(self) -> dict[str, Any]:
        return self.model.facts.preprocessing | {"normalize": self.args.normalize}


def _predicted(batch: Embedded, args: FeatureArgs) -> Predicted:
    vectors = batch.vectors
    if args.normalize:
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    # A copy in Arrow's own pool. Kept among the model's freed activations, the vectors would fragment the heap.
    values = pa.concat_arrays([pa.array(vectors.ravel())])
    embeddings = pa.FixedSizeListArray.from_arrays(values, vectors.shape[1])
    return Predicted(batch.samples, {"embedding": embeddings, TRUNCATED: batch.truncated})
