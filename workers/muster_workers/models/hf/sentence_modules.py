"""Reads the files in which sentence-transformers says how a model turns token vectors into one for the text."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor, nn

from muster.wire.uris import inner_path
from muster_workers.base.failures import BadInput, blame
from muster_workers.models.capabilities import Similarity
from muster_workers.models.checkpoints.checkpoint import Checkpoint

MODULES = "modules.json"

Files = Callable[[str], Path | None]
"""Returns a file of the model by its path, or None if it has none."""

# In the order in which several are joined, under the keys of earlier releases.
_POOLINGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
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
        if not (listed := settings(MODULES)):
            return None
        kinds = [
            each["type"].rpartition(".")[2] for each in listed if each["type"].startswith("sentence_transformers.")
        ]
        if len(kinds) < len(listed) or kinds[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {"Dense", "Normalize"}:
            named = ", ".join(each["type"] for each in listed)
            raise ValueError(f"Muster knows a Transformer, a Pooling, and then Dense and Normalize, but it has {named}")
        folders = [_inside(each["path"]) for each in listed]
        found = _pooling(json.loads(_required(files, f"{folders[1]}/config.json").read_bytes()))
        for kind, folder in zip(kinds[2:], folders[2:], strict=True):
            found.layers.append(layer := Dense(settings(f"{folder}/config.json")) if kind == "Dense" else Normalize())
            if kind == "Dense":
                weights = files(f"{folder}/model.safetensors") or _required(files, f"{folder}/pytorch_model.bin")
                Checkpoint((weights,), f"{folder} of {model}").load_into(layer)
                found.weight_files.append(weights)
        _add_transformer(
            found, next(filter(None, (settings(f"sentence_{each}_config.json") for each in _FAMILIES)), {})
        )
        _add_usage(found, settings("config_sentence_transformers.json"))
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


def _inside(folder: str) -> str:
    if (path := inner_path(folder)) is None:
        raise ValueError(f"the module {folder!r:.200} lies outside its folder")
    return str(path)


def _required(files: Files, path: str) -> Path:
    if (file := files(path)) is None:
        raise ValueError(f"it has no {path}")
    return file
