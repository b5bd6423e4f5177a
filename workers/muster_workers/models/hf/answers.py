"""Finds the span of a context that answers a question."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import log_softmax

from muster_workers.data.cell_refs import Unreadable
from muster_workers.models.capabilities import Prepared, Span
from muster_workers.models.hf.windows import Window, WindowRunner, positions_of


class _Question(NamedTuple):
    windows: list[Window]
    offsets: list[tuple[int, int]]
    """The characters of each token."""
    truncated: bool


class AnswerRunner(WindowRunner):
    usual_window = 384  # as BERT was tuned on SQuAD, and most models since

    def encode(self, question: str, context: str) -> _Question:
        encoding = self._loaded.preprocess(question.lstrip(), context, return_offsets_mapping=True, verbose=False)
        offsets = encoding.pop("offset_mapping")
        if not (body := positions_of(encoding, 1)):
            raise Unreadable("its context is empty")
        left_out = positions_of(encoding, 0)[self._window // 3 :] if len(offsets) > self._window else range(0)
        return _Question(self._windows(encoding, body, left_out), offsets, bool(left_out))

    def extract(self, samples: Sequence[Prepared], most_tokens: int) -> list[Span]:
        pairs = zip(samples, self._logits(samples), strict=True)
        return [self._best(sample.value, logits, most_tokens) for sample, logits in pairs]

    def _token_logits(self, output: Any) -> torch.Tensor:
        return torch.stack([output.start_logits, output.end_logits], dim=-1)

    def _best(self, question: _Question, logits: Sequence[np.ndarray], most_tokens: int) -> Span:
        """Take the highest sum of a start's and an end's logits in any window, and the lowest for "no answer"."""
        candidates, no_answer = [], np.inf
        for window, own in zip(question.windows, logits, strict=True):
            tokens, marker = window.inputs["input_ids"], self._loaded.preprocess.cls_token_id
            no_answer = min(no_answer, own[tokens.index(marker) if marker in tokens else 0].sum())
            body = slice(window.offset, window.offset + len(window.body))
            first, last, total = best_span(own[body, 0], own[body, 1], most_tokens)
            shares = log_softmax(own, axis=0)[body]
            candidates.append((total, window.body[first], window.body[last], shares[first, 0] + shares[last, 1]))
        total, first, last, log_score = max(candidates, key=lambda each: each[0])
        start, end = question.offsets[first][0], question.offsets[last][1]
        return Span(start, end, float(total - no_answer), float(np.exp(log_score)), question.truncated)


def best_span(starts: np.ndarray, ends: np.ndarray, most_tokens: int) -> tuple[int, int, float]:
    """Return the first and the last token of the best span that is short enough, and the sum of their logits."""
    width = min(most_tokens, len(ends))
    following = np.lib.stride_tricks.sliding_window_view(np.concatenate([ends, np.full(width - 1, -np.inf)]), width)
    sums = starts[:, None] + following
    first, further = divmod(int(sums.argmax()), width)
    return first, first + further, float(sums[first, further])
