"""Reads the files in which sentence-transformers says how a model turns token vectors into one for the text."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor, nn

from muster_workers.base.failures import BadInput, blame
from muster_workers.models.capabilities import Similarity
from muster_workers.models.checkpoints.checkpoint import Checkpoint
from muster_workers.models.checkpoints.sentence_files import TRANSFORMER_SETTINGS, USAGE, Files, listed_modules

# In the order in which several are joined, under the keys of earlier releases.
_POOLINGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
# A setting with another value would change the vectors in a way that is not followed here.
_USUAL_SETTINGS = {
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_KNOWN_SETTINGS = ("max_seq_length", "do_lower_case", "unpad_inputs", "transformer_task")


@dataclass
class SentenceModules:
    pooling: list[str]
    pools_prefix: bool = True
    layers: nn.Sequential = field(default_factory=nn.Sequential)
    """What follows the pooling."""
    weight_files: list[Path] = field(default_factory=list)
    most_tokens: int | None = None
    lowers_case: bool = False
    dimensions: int | None = None
    """How many of the first values are kept."""
    similarity: Similarity = "cosine"
    prefixes: dict[str, str] = field(default_factory=dict)


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=1)


class Dense(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
        if activation not in _ACTIVATIONS or settings.get("use_residual"):
            raise ValueError(f"a Dense module may have no residual, and only one of {', '.join(_ACTIVATIONS)}")
        self.linear = nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
        self.activation: nn.Module = getattr(nn, activation)()

    def forward(self, vectors: Tensor) -> Tensor:
        activated: Tensor = self.activation(self.linear(vectors))
        return activated


def sentence_modules(files: Files, model: str) -> SentenceModules | None:
    """Return what the model's files say, or None if it was not saved by sentence-transformers."""

    def settings(path: str) -> Any:
        return json.loads(file.read_bytes()) if (file := files(path)) else {}

    with blame(BadInput, f"Cannot follow the sentence-transformers files of {model}"):
        if not (listed := listed_modules(files)):
            return None
        kinds = [each.kind for each in listed]
        if kinds[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {"Dense", "Normalize"}:
            named = ", ".join(each.type for each in listed)
            raise ValueError(f"Muster knows a Transformer, a Pooling, and then Dense and Normalize, but it has {named}")
        found = _pooling(json.loads(_required(files, listed[1].settings).read_bytes()))
        for module in listed[2:]:
            found.layers.append(layer := Dense(settings(module.settings)) if module.kind == "Dense" else Normalize())
            if module.kind == "Dense":
                found.weight_files.append(weights := _required(files, *module.weights))
                Checkpoint((weights,), f"{module.folder} of {model}").load_into(layer)
        _add_transformer(found, next(filter(None, map(settings, TRANSFORMER_SETTINGS)), {}))
        _add_usage(found, settings(USAGE))
        return found


def pooled(tokens: Tensor, mask: Tensor, modes: list[str]) -> Tensor:
    """Return a vector for each row of token vectors, from those that the mask leaves. Rows are padded on the right."""
    tokens, rows = tokens.float(), torch.arange(len(tokens), device=tokens.device)
    positions = torch.arange(1, mask.size(1) + 1, device=mask.device)

    def by(mode: str) -> Tensor:
        if mode in ("cls", "lasttoken"):
            return tokens[rows, (mask * (positions if mode == "lasttoken" else 1)).argmax(dim=1)]
        if mode == "max":
            return tokens.masked_fill(mask[..., None] == 0, -torch.inf).amax(dim=1)
        weights = (mask * (positions if mode == "weightedmean" else 1)).float()
        total = weights.sum(dim=1, keepdim=True).clamp(min=1e-9)
        return (weights[:, None] @ tokens)[:, 0] / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)

    return torch.cat(list(map(by, modes)), dim=1)


def _pooling(settings: dict[str, Any]) -> SentenceModules:
    modes = settings.get("pooling_mode") or [mode for key, mode in _POOLINGS.items() if settings.get(key)] or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    for mode in (each for each in modes if each not in _POOLINGS.values()):
        raise ValueError(f"Muster knows no pooling {mode!r:.80}")
    return SentenceModules(modes, settings.get("include_prompt", True))


def _add_transformer(found: SentenceModules, settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if value and name not in _KNOWN_SETTINGS and value != _USUAL_SETTINGS.get(name):
            raise ValueError(f"Muster does not know what its `{name}` does to the vectors")
    found.most_tokens, found.lowers_case = settings.get("max_seq_length"), bool(settings.get("do_lower_case"))


def _add_usage(found: SentenceModules, settings: dict[str, Any]) -> None:
    found.dimensions, found.similarity = settings.get("truncate_dim"), settings.get("similarity_fn_name") or "cosine"
    if found.similarity not in get_args(Similarity):
        raise ValueError(f"Muster knows no similarity {found.similarity!r:.80}")
    prompts = settings.get("prompts") or {}
    found.prefixes["any"] = default = prompts.get(settings.get("default_prompt_name")) or ""
    for use, names in _PROMPT_NAMES.items():
        found.prefixes[use] = next((prompts[name] for name in names if prompts.get(name)), default)


def _required(files: Files, *paths: str) -> Path:
    """Return the first of these files that is there."""
    if (file := next(filter(None, map(files, paths)), None)) is None:
        raise ValueError(f"it has no {' or '.join(paths)}")
    return file
