import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch

from muster.wire.tasks.sentence_similarity import SimilarityArgs
from muster_workers.base.blocks import Block, Cell, Table
from muster_workers.data.cell_refs import Unreadable
from muster_workers.data.records import Source
from muster_workers.interfaces.listing import SampleLister
from muster_workers.interfaces.samples import Sample, as_text
from muster_workers.interfaces.task import TRUNCATED, Columns, Predicted, Scores, Summary, Task
from muster_workers.models.capabilities import Prepared, TextEmbedder
from muster_workers.models.similarity import similarities
from muster_workers.tasks.classification.mistakes import text_of
from muster_workers.tasks.sentence_similarity.metrics import mid_ranks

_ROLES = ("input", "input_pair")
_DECIMAL_COMMA = re.compile(r"\s*-?\d+,\d+\s*")


class ScoreLister(SampleLister):
    def sample_of(self, number: int, name: str, cells: dict[str, Any], source: Source) -> Sample:
        """Read the label as a number here, so that its hash is the same in any kind of file."""
        sample = super().sample_of(number, name, cells, source)
        with suppress(ValueError, TypeError, OverflowError):
            has_comma = isinstance(sample.label, str) and _DECIMAL_COMMA.fullmatch(sample.label)
            return sample._replace(label=float(sample.label.replace(",", ".") if has_comma else sample.label))
        return sample


class SentenceSimilarity(Task[TextEmbedder]):
    lister = ScoreLister
    args: SimilarityArgs

    def prepare(self, sample: Sample) -> list[str]:
        return [as_text(sample.cells[role]) for role in _ROLES]

    def predict(self, samples: Iterable[Prepared]) -> Iterator[Predicted]:
        if not (pairs := list(samples)):
            return
        texts = [
            Prepared(2 * row + side, each.name, each.value[side]) for row, each in enumerate(pairs) for side in (0, 1)
        ]
        batches = list(self.model.embed(texts, self._prefix))
        order = np.argsort([text.number for batch in batches for text in batch.samples])
        vectors = torch.from_numpy(np.concatenate([batch.vectors for batch in batches])[order]).double()
        were_cut = np.concatenate([batch.truncated for batch in batches])[order].reshape(-1, 2).any(axis=1)
        alike = similarities(vectors[::2, None], vectors[1::2, None], self.model.similarity)
        yield Predicted(pairs, {"prediction": alike.flatten().numpy()}, were_cut)

    def outputs(self, predicted: Predicted) -> Columns:
        return {**predicted.columns, TRUNCATED: predicted.details}

    def preprocessing(self) -> dict[str, Any]:
        return self.model.facts.preprocessing | {"prefix": self._prefix, "similarity": self.model.similarity}

    def read_label(self, sample: Sample) -> float:
        label = super().read_label(sample)
        if not isinstance(label, float) or not math.isfinite(label):
            raise Unreadable(f"its label {label!r:.80} is not a number")
        return label

    def score(self, predicted: Predicted, labels: Sequence[float]) -> Columns:
        return {"label": labels, **predicted.columns, "truncated": predicted.details}

    def summarize(self, scores: Scores) -> Summary:
        return Summary(report=_worst(scores), truncated=pc.sum(scores.table["truncated"]).as_py())

    @property
    def _prefix(self) -> str:
        return self.model.prefix_for("any", self.args.prefix)


def _worst(scores: Scores) -> Iterator[Block]:
    sides = [scores.table[name].to_numpy() for name in ("label", "prediction")]
    ours, theirs = (mid_ranks(np.unique(side, return_inverse=True)[1], np.ones(len(side))) for side in sides)
    worst = scores.worst(abs(ours - theirs))
    rows: list[Sequence[Cell]] = [
        (sample.number, *(text_of(sample, role) for role in _ROLES), *(float(side[row]) for side in sides))
        for row, sample in zip(worst, scores.fetch(worst), strict=True)
    ]
    note = "The pairs whose rank by the model is farthest from their rank by the labels."
    yield Table("Worst mistakes", rows, ["Index", "First", "Second", "Label", "Similarity"], note=note)
