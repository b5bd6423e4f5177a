"""Reads a text of any length in windows that overlap, for models that give logits for each token."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from muster_workers.base.failures import BadInput, JobFailure
from muster_workers.base.iterators import batched
from muster_workers.models.backend import OpenOptions
from muster_workers.models.capabilities import ModelFacts, Prepared
from muster_workers.models.hf.text import by_length, most_tokens, padded
from muster_workers.models.pytorch import onednn
from muster_workers.models.pytorch.encoder import Encoded
from muster_workers.models.pytorch.loaded import LoadedModel
from muster_workers.models.pytorch.runner import Runner

_SHORTEST_WINDOW = 16
_MOST_OVERLAP = 128


class Window(NamedTuple):
    inputs: dict[str, list[int]]
    body: range
    """The positions in the whole text of the tokens that only some windows have."""
    offset: int
    """Where those begin in this window."""


def with_fast_tokenizer(module: Any, tokenizer: Any, name: str) -> LoadedModel:
    if not tokenizer.is_fast:
        raise BadInput(f"The tokenizer of {name} does not say where its tokens are in the text; add its tokenizer.json")
    onednn.use_for_linear_layers(module)
    return LoadedModel(module, tokenizer)


class WindowRunner(Runner[LoadedModel]):
    """Each sample's value has a list of `windows`."""

    usual_window: int

    def __init__(
        self, name: str, loaded: LoadedModel, facts: ModelFacts, failure: type[JobFailure], options: OpenOptions
    ) -> None:
        most = most_tokens(loaded.module, loaded.preprocess)
        self._window = options.window or min(self.usual_window, most)
        if not _SHORTEST_WINDOW <= self._window <= most:
            raise BadInput(f"For {name}, `window` must be from {_SHORTEST_WINDOW} to {most:,} tokens")
        self._overlap = min(self._window // 3, _MOST_OVERLAP)
        facts = replace(facts, preprocessing={"window": self._window, "overlap": self._overlap})
        super().__init__(name, loaded, facts, failure, options)

    def _windows(self, encoding: Any, body: range, left_out: range = range(0)) -> list[Window]:
        """Cut up the tokens in `body`. Each window has all the others, except those that are `left_out`."""
        before = [position for position in range(body.start) if position not in left_out]
        after = range(body.stop, len(encoding["input_ids"]))
        room = self._window - len(before) - len(after)
        step = room - min(self._overlap, room - 1)
        parts = (body[start : start + room] for start in range(0, max(len(body) - room, 0) + step, step))
        return [
            Window(
                {name: [values[each] for each in (*before, *part, *after)] for name, values in encoding.items()},
                part,
                len(before),
            )
            for part in parts
        ]

    def _logits(self, samples: Sequence[Prepared]) -> list[list[np.ndarray]]:
        """Return the logits of each window of each sample, in float64 and with a row for each token."""
        found: list[list[np.ndarray]] = [[np.empty(0)] * len(each.value.windows) for each in samples]
        rows = [
            Encoded((row, column, window.inputs), len(window.inputs["input_ids"]))
            for row, sample in enumerate(samples)
            for column, window in enumerate(sample.value.windows)
        ]
        for batch in self._batches(sorted(rows, key=lambda each: -each.length)):
            with self.running(samples[batch[0].value[0]].name):
                inputs = padded([each.value[2] for each in batch], self._loaded.preprocess)
                output = self._loaded.module(**{name: self._loaded.on_device(each) for name, each in inputs.items()})
                logits = self._token_logits(output).cpu().double().numpy()
            for ((row, column, _), length, _), own in zip(batch, logits, strict=True):
                if not np.isfinite(own[:length]).all():
                    self._refuse_non_finite(samples[row].name)
                found[row][column] = own[:length]
            self._options.meter.beat()
        return found

    def _token_logits(self, output: Any) -> torch.Tensor:
        logits: torch.Tensor = output.logits
        return logits

    def _batches(self, rows: Sequence[Encoded]) -> Iterator[Sequence[Encoded]]:
        for batch in batched(rows, self._options.batch_size):
            yield from by_length(batch) if self._loaded.device.type == "cpu" else [batch]


def positions_of(encoding: Any, sequence: int) -> range:
    """Return where the tokens of the first or the second text are."""
    own = [position for position, each in enumerate(encoding.sequence_ids()) if each == sequence]
    return range(own[0], own[-1] + 1) if own else range(0)
