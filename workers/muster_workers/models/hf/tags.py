"""Gives each word of a text the class of its first token."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from muster_workers.models.capabilities import Prepared
from muster_workers.models.hf.heads import class_names
from muster_workers.models.hf.windows import Window, WindowRunner, positions_of


class _Words(NamedTuple):
    windows: list[Window]
    first_tokens: list[int | None]


class TagRunner(WindowRunner):
    usual_window = 512

    @property
    def classes(self) -> list[str]:
        return class_names(self._loaded.module)

    def encode(self, words: Sequence[str]) -> _Words:
        encoding = self._loaded.preprocess(list(words), is_split_into_words=True, verbose=False)
        first = {word: position for position, word in reversed(list(enumerate(encoding.word_ids())))}
        body = positions_of(encoding, 0)
        return _Words(self._windows(encoding, body) if body else [], list(map(first.get, range(len(words)))))

    def classify(self, samples: Sequence[Prepared]) -> list[list[int | None]]:
        return [_classes(sample.value, logits) for sample, logits in zip(samples, self._logits(samples), strict=True)]


def _classes(words: _Words, logits: Sequence[np.ndarray]) -> list[int | None]:
    """Each token goes by the window in which it is farthest from an end."""
    best: dict[int, tuple[int, int]] = {}
    for (_, body, offset), own in zip(words.windows, logits, strict=True):
        for position, likeliest in zip(body, own[offset:].argmax(axis=1).tolist(), strict=False):
            if (margin := min(position - body[0], body[-1] - position)) > best.get(position, (-1, 0))[0]:
                best[position] = margin, likeliest
    return [None if token is None else best[token][1] for token in words.first_tokens]
