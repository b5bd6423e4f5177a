"""PEFT adapters. One never changes the weights of the model that it is put on, which other jobs may share."""

import copy
import hashlib
import json
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from muster.wire.redaction import redact_uri
from muster.wire.uris import scheme_of
from muster_workers.base.failures import BadInput, blame
from muster_workers.data.folders import files_under
from muster_workers.data.inputs import Inputs
from muster_workers.models.checkpoints.checkpoint import Checkpoint
from muster_workers.models.checkpoints.expected import some_of
from muster_workers.models.checkpoints.files import ADAPTER_CONFIG
from muster_workers.models.checkpoints.sentence_files import MODULES, TRANSFORMER_SETTINGS, USAGE, listed_modules

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
_OF_TOKENIZERS = (*_VOCABULARIES, "merges.txt", "added_tokens.json", "tokenizer_config.json", "special_tokens_map.json")
_OF_GENERATION = ("chat_template.jinja", "generation_config.json")
_OF_SENTENCE_TRANSFORMERS = (MODULES, USAGE, *TRANSFORMER_SETTINGS)
_OF_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_BESIDE = (*_OF_TOKENIZERS, *_OF_GENERATION, *_OF_PROCESSORS, *_OF_SENTENCE_TRANSFORMERS, "config.json")
_PREFIX = "base_model.model."
# The others need PEFT's wrapper around each call, compile kernels, or load further adapters from paths of their own.
_TYPES = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR")
_REFUSED_SETTINGS = ("megatron_config", "alora_invocation_tokens", "arrow_config", "loftq_config")
_INITS_FROM_DATA = {"lora_ga": "LoRA-GA", "corda": "CorDA", "astra": "Astra"}
_WITH_HEADS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_AS_PLAIN_LORA = "save it with PEFT's `path_initial_model_for_weight_conversion`, or merge it into its model"
_ITS_OWN = re.compile(r"\.(lora|ia3|hada|lokr)_")
_ALWAYS_SAVED = re.compile(r"(?<!\.ranknum)\.default(\.|$)")
_HEAD = re.compile(r"(^|\.)(classifier|score|classifier\.out_proj)\.weight$")


class NoAdapter(BadInput):
    """A folder lacks an adapter's config or its weights."""


@dataclass
class Adapter:
    config_file: Path
    checkpoint: Checkpoint
    beside: dict[str, Path]
    """The files of a tokenizer, a processor, a config and sentence-transformers that were saved with it, by path."""

    @classmethod
    def at(cls, uri: str, inputs: Inputs) -> "Adapter":
        """Fetch the adapter in a folder, or in `hf://ORG/NAME[@REVISION]`."""
        if scheme_of(uri) == "hf":
            repo, _, revision = uri.removeprefix("hf://").partition("@")
            return cls.on_hub(repo, revision or None)
        files = files_under(inputs, uri.rstrip("/") + "/") or {}
        return cls._among(redact_uri(uri), lambda name: inputs.file(files[name].uri) if name in files else None)

    @classmethod
    def on_hub(cls, repo: str, revision: str | None) -> "Adapter":
        from muster_workers.hub.files import hub_file, hub_file_or_none, hub_folder

        commit = hub_file(repo, ADAPTER_CONFIG, revision).parent.name
        folder = hub_folder(repo, commit, [*_WEIGHTS, *_BESIDE])

        def fetch(name: str) -> Path | None:
            if "/" in name:
                return hub_file_or_none(repo, name, commit)
            return folder / name if (folder / name).exists() else None

        return cls._among(repo, fetch)

    @classmethod
    def _among(cls, shown: str, fetch: Callable[[str], Path | None]) -> "Adapter":
        config, weights = fetch(ADAPTER_CONFIG), next(filter(None, map(fetch, _WEIGHTS)), None)
        if not (config and weights):
            raise NoAdapter(f"{shown} is no PEFT adapter: it needs {ADAPTER_CONFIG} and {_WEIGHTS[0]}")
        with blame(BadInput, f"Cannot read the {MODULES} of {shown}"):
            names = [*_BESIDE, *(path for module in listed_modules(fetch) for path in module.paths)]
        return cls(config, Checkpoint((weights,), shown), {name: file for name in names if (file := fetch(name))})

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @cached_property
    def sha256(self) -> str:
        hashes = [hashlib.sha256(file.read_bytes()).hexdigest() for file in (self.config_file, *self.beside.values())]
        return hashlib.sha256("".join([*hashes, self.checkpoint.sha256]).encode()).hexdigest()

    @property
    def has_tokenizer(self) -> bool:
        return any(name in self.beside for name in _VOCABULARIES)

    @property
    def has_processor(self) -> bool:
        return any(name in self.beside for name in _OF_PROCESSORS)

    @property
    def saw_no_token_types(self) -> bool:
        """Whether it was trained under PEFT's wrapper for question answering, which drops `token_type_ids`.

        That wrapper saves `inference_mode` as true, and transformers' `add_adapter`, which keeps them, does not.
        """
        return self.settings.get("task_type") == "QUESTION_ANS" and bool(self.settings.get("inference_mode"))

    @cached_property
    def head_config(self) -> dict[str, Any]:
        """The model's config that lies beside it, if it brings a classifier's head."""
        if not (self.classes and (file := self.beside.get("config.json"))):
            return {}
        with blame(BadInput, f"Cannot read the config.json of {self.name}"):
            config = dict(json.loads(file.read_bytes()))
            return config | {"id2label": dict(config.get("id2label", {}))}

    @property
    def id2label(self) -> dict[str, str] | None:
        """The names of its head's classes, if a config beside it has them."""
        names = self.head_config.get("id2label", {})
        return names if len(names) == self.classes else None

    @cached_property
    def settings(self) -> dict[str, Any]:
        with blame(BadInput, f"The {ADAPTER_CONFIG} of {self.name} is not a JSON object"):
            settings = dict(json.loads(self.config_file.read_bytes()))
        if (kind := settings.get("peft_type")) not in _TYPES:
            raise BadInput(f"{self.name} is an adapter of the type {kind!r:.80}; Muster takes {', '.join(_TYPES)}")
        for name in filter(settings.get, _REFUSED_SETTINGS):
            raise BadInput(f"{self.name} has `{name}`, which Muster does not take; merge the adapter into its model")
        if method := _INITS_FROM_DATA.get(str(settings.get("init_lora_weights"))):  # No load can repeat that change.
            raise BadInput(f"{self.name} was trained on a base that {method} had changed; {_AS_PLAIN_LORA}")
        return settings

    @property
    def caveats(self) -> list[str]:
        if not str(self.settings.get("init_lora_weights")).startswith("pissa_niter_"):
            return []
        return [
            f"{self.name} was trained on a base that a randomised SVD had changed, which each load can only "
            f"approximate; for exact figures, {_AS_PLAIN_LORA}"
        ]

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        return self.checkpoint.weights_for([]).state

    @property
    def classes(self) -> int | None:
        """The size of the classifier's head that the adapter brings, if it has one."""
        return next((len(each) for name, each in self.tensors.items() if _HEAD.search(name)), None)

    @property
    def has_head(self) -> bool:
        return bool(self.classes) or f"{_PREFIX}qa_outputs.weight" in self.tensors

    @property
    def whole_weights(self) -> list[str]:
        """The model's names of the weights that the adapter replaces, as it does those of a new head."""
        return sorted(name.removeprefix(_PREFIX) for name in self.tensors if not _ITS_OWN.search(name))

    def put_on(self, module: Any) -> nn.Module:
        """Add the adapter's layers to the module, and return it. Its own tensors are never written to."""
        import peft  # It is slow to import.

        with blame(BadInput, f"The adapter {self.name} does not fit the model"):
            # `auto_mapping` names a module to import, and the base has been loaded already.
            settings = self.settings | {"auto_mapping": None, "base_model_name_or_path": None, "inference_mode": False}
            if any(each.is_meta for each in module.parameters()):  # PiSSA's start and its like need the base's values.
                settings["init_lora_weights"] = True
            if settings.get("task_type") in _WITH_HEADS and not self.whole_weights:
                settings["task_type"] = None  # PEFT would expect the head, which transformers' `add_adapter` omits.
            config = peft.PeftConfig.from_peft_type(**settings)
            self._fit_vocabulary(module)
            self._unshare(module)
            with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
                adapted = peft.get_peft_model(module, config)
                loaded: Any = peft.set_peft_model_state_dict(adapted, dict(self.tensors))
        # A tied head's trained tokens are saved, and then read from the embeddings' instead.
        tied = {f"{name}.default" for name in loaded.unexpected_keys}.intersection(loaded.missing_keys)
        if unused := [name for name in loaded.unexpected_keys if f"{name}.default" not in tied]:
            raise BadInput(f"The adapter {self.name} has weights that the model has no place for: {some_of(unused)}")
        if missing := [name for name in loaded.missing_keys if _ALWAYS_SAVED.search(name) and name not in tied]:
            raise BadInput(f"The adapter {self.name} lacks {some_of(missing)}, which its config calls for")
        inner: nn.Module = adapted.get_base_model()
        return inner.eval()

    def _fit_vocabulary(self, module: Any) -> None:
        """Resize the embeddings if the adapter brings others, as one that was trained with more tokens does."""
        if not hasattr(module, "resize_token_embeddings") or module.main_input_name != "input_ids":
            return
        table = module.get_input_embeddings()
        name = next(name for name, layer in module.named_modules() if layer is table)
        tails = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
        saved = (self.tensors.get(f"{_PREFIX}{name}.{tail}") for tail in tails)
        for weight in (each for each in saved if each is not None and len(each) != len(table.weight)):
            module.resize_token_embeddings(len(weight), mean_resizing=False)

    def _unshare(self, module: nn.Module) -> None:
        """Copy each weight that loading may write to: one that the file may hold, or any if the adapter's start did."""
        shapes = {each.shape for each in self.tensors.values()}
        changes_base = self.settings.get("init_lora_weights", True) not in _PLAIN_INITS
        for weight in module.parameters():
            if changes_base or weight.shape in shapes:
                weight.data = weight.data.clone()


def sharing_weights(module: nn.Module) -> nn.Module:
    """Return a copy of the module whose parameters use the same memory."""
    shared = {id(each): nn.Parameter(each.data, each.requires_grad) for each in module.parameters()}
    return copy.deepcopy(module, shared)
