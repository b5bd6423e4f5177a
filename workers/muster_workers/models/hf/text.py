"""Hugging Face classifiers of text, and the lengths and padding of any model's texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from muster_workers.models.pytorch import onednn
from muster_workers.models.pytorch.classifier import LoadedClassifier
from muster_workers.models.pytorch.encoder import Encoded, checked

_CALL_COSTS_TOKENS = 40  # One more call costs as much as this many tokens, since it reads all the weights again.


def classifier(module: Any, tokenizer: Any, classes: list[str] | None) -> LoadedClassifier:
    # A decoder finds each text's end by the config's padding id, so the two must agree.
    pad_id = getattr(module.config, "pad_token_id", None)
    if pad_id is not None and 0 <= pad_id < len(tokenizer):
        tokenizer.pad_token_id = pad_id
    else:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        module.config.pad_token_id = tokenizer.pad_token_id
    tokenizer.model_max_length = most_tokens(module, tokenizer)
    if position_table(module):
        tokenizer.padding_side = "right"  # Padding on the left would shift every token's position.
    onednn.use_for_linear_layers(module)
    return _TextClassifier(module, tokenizer, classes=classes)


def most_tokens(module: Any, tokenizer: Any) -> int:
    return int(min(tokenizer.model_max_length, longest_text(module) or tokenizer.model_max_length))


def padded(rows: Sequence[Mapping[str, Sequence[int]]], tokenizer: Any, length: int = 0) -> dict[str, torch.Tensor]:
    """Stack tokenized texts, padded on the right. The tokenizer's own `pad` takes as long as a small model does."""
    length, stacked = length or max(1, *(len(row["input_ids"]) for row in rows)), {}
    for name in rows[0]:
        stacked[name] = np.full((len(rows), length), (tokenizer.pad_token_id or 0) * (name == "input_ids"), np.int64)
        for place, row in zip(stacked[name], rows, strict=True):
            place[: len(row[name])] = row[name]
    return {name: torch.from_numpy(each) for name, each in stacked.items()}


def position_table(module: nn.Module) -> nn.Embedding | None:
    """Return the model's learned position embedding, which bounds the length of a text, or None."""
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Embedding) and name.endswith(("position_embeddings", "position_embedding", "wpe")):
            return layer
    return None


def longest_text(module: Any) -> int | None:
    bounds = [getattr(module.config.get_text_config(), "max_position_embeddings", None) or 0]
    if table := position_table(module):
        bounds.append(table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1))
    return min((bound for bound in bounds if bound > 0), default=None)


@dataclass(kw_only=True)
class _TextClassifier(LoadedClassifier):
    """A text classifier, whose batches are padded to their longest text."""

    def encode(self, sample: str | tuple[str, str]) -> Encoded:
        texts = (sample,) if isinstance(sample, str) else sample
        encoded = self.preprocess(*texts, verbose=False)
        truncated = len(encoded["input_ids"]) > self.preprocess.model_max_length
        if truncated:
            encoded = self.preprocess(*texts, truncation=True)
        return Encoded(dict(encoded), len(encoded["input_ids"]), truncated)

    def collate(self, batch: Sequence[Encoded]) -> Any:
        parts = by_length(batch) if self.device.type == "cpu" else [batch]
        return [
            {name: self.pinned(torch.tensor(rows, dtype=torch.int64)) for name, rows in lists.items()}
            for lists in (self.preprocess.pad([sample.value for sample in part]) for part in parts)
        ]

    def outputs(self, collated: Any) -> torch.Tensor:
        def of(part: dict[str, torch.Tensor]) -> torch.Tensor:
            output = self.module(**{name: self.on_device(tensor) for name, tensor in part.items()})
            return checked(output, len(part["input_ids"]))

        return torch.cat(list(map(of, collated)))


def by_length(batch: Sequence[Encoded]) -> list[Sequence[Encoded]]:
    """Split a batch that is sorted longest first, wherever that saves more padding than a call costs on a CPU."""
    # An empty text may have no token at all, and cannot run by itself.
    indices = (index for index, each in enumerate(batch) if each.length or not index)
    saved, cut = max(((batch[0].length - batch[index].length) * (len(batch) - index), index) for index in indices)
    return [*by_length(batch[:cut]), *by_length(batch[cut:])] if saved > _CALL_COSTS_TOKENS else [batch]
