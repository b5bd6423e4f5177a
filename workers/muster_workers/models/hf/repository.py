"""Reads a Hugging Face model's config, weights, tokenizer and processors, from the hub or from a folder."""

from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import huggingface_hub
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from muster.wire.base import suggestion
from muster.wire.models import ModelParams
from muster_workers.base.failures import BadInput, ServiceUnavailable, blame
from muster_workers.data.inputs import Inputs
from muster_workers.hub.files import NoSuchFile, hub_file, hub_file_or_none, hub_folder
from muster_workers.models.checkpoints.checkpoint import Checkpoint
from muster_workers.models.checkpoints.files import ADAPTER_CONFIG, files_passed_over, holds_checkpoint
from muster_workers.models.checkpoints.sentence_files import MODULES
from muster_workers.models.hf import files as hf_files
from muster_workers.models.hf import ties as hf_ties
from muster_workers.models.hf.folders import ModelFolder
from muster_workers.models.hf.validation import validate_settings
from muster_workers.models.pytorch.adapters import Adapter

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.codes", "*.spm", "*.bpe", "*.jinja"]
_MODEL_FILES = [*_SMALL_FILES, "*.py", "*.safetensors", "pytorch_model*.bin"]


class Repository:
    """One job's model files. Unless the job trusts the model's own code, its settings are validated before use."""

    def __init__(self, params: ModelParams, inputs: Inputs) -> None:
        self.params = params
        self.inputs = inputs
        self.name = params.model_name
        self._trusted = params.trust_remote_code

    def resolve_revision(self) -> str:
        """Return the commit on the hub, or the hash of an upload or a folder."""
        if not self.params.model_uri:
            return self._commit
        return self._own.version(_MODEL_FILES, with_subfolders=self._own.has(MODULES))

    def own_checkpoint(self, revision: str | None) -> Checkpoint | None:
        if own := self.weights(revision):
            return own
        if not self.params.model_uri:
            raise BadInput(f"{self.name} has no weights that can be fetched; give `weights`")
        return Checkpoint.at(self._own.uri, self.inputs) if holds_checkpoint(self._own.names) else None

    def adapter(self) -> Adapter | None:
        """Return the PEFT adapter that the folder or repository holds, if it has one."""
        if self.params.model_uri:
            return Adapter.at(self._own.uri, self.inputs) if self._own.has(ADAPTER_CONFIG) else None
        try:
            commit = self.resolve_revision()
        except NoSuchFile as no_config:
            with suppress(NoSuchFile):
                return Adapter.on_hub(self.name, self.params.revision)
            raise no_config from None
        # The client's cache remembers a file that a commit lacks, which saves all later jobs a request.
        known = huggingface_hub.try_to_load_from_cache(self.name, ADAPTER_CONFIG, revision=commit)
        if known is None or isinstance(known, str):
            with suppress(NoSuchFile, *[ServiceUnavailable] * (known is None)):
                return Adapter.on_hub(self.name, commit)
        return None

    def is_whole_model(self) -> bool:
        """Return whether it has a config and weights of its own."""
        with suppress(NoSuchFile):
            if self.params.model_uri and not self._own.has("config.json"):
                return False
            return self.weights(self.resolve_revision()) is not None
        return False

    @cached_property
    def _commit(self) -> str:
        return hub_file(self.name, "config.json", self.params.revision).parent.name

    @cached_property
    def _own(self) -> ModelFolder:
        return ModelFolder(self.name, self.inputs)

    def _folder(self, revision: str | None, patterns: list[str]) -> Path:
        return self._own.fetch(patterns) if self.params.model_uri else hub_folder(self.name, revision, patterns)

    def small_files(self, revision: str | None) -> Path:
        """Return a folder that has the files of the model's config, tokenizer and processors."""
        return self._validated(self._folder(revision, _SMALL_FILES))

    def file(self, revision: str | None, path: str) -> Path | None:
        """Return one of the model's files, which may lie in a subfolder, or None if it has no such file."""
        if self.params.model_uri:
            return self.inputs.file(self._own.uri + path) if self._own.has(path) else None
        return hub_file_or_none(self.name, path, revision)

    def config_folder(self, revision: str | None) -> Path:
        if self.params.model_uri or self._trusted:
            return self._folder(revision, ["config.json", "*.py"])
        return hub_file(self.name, "config.json", revision).parent

    def _validated(self, folder: Path) -> Path:
        if not self._trusted:
            validate_settings(folder, self.params.model_args, self.inputs)
        return folder

    def config(self, revision: str | None) -> Any:
        folder = self._validated(self.config_folder(revision))
        settings, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        if (
            "auto_map" in settings
            and settings.get("model_type") not in transformers.CONFIG_MAPPING
            and not self._trusted
        ):
            raise BadInput(f"{self.name} is made of its own code; to run it, set `trust_remote_code`")
        config: Any = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=self._trusted)
        if overrides := self.params.model_args:
            self._refuse_unknown_nested(config, overrides)
            # Do not pass these to `from_pretrained`, which reads some keywords as paths to load from.
            config, unused = type(config).from_dict(settings, **overrides | {"return_unused_kwargs": True})
            for name in sorted(unused):
                raise BadInput(f"The config of {self.name} has no {name!r}{suggestion(name, config.to_dict())}")
            if "id2label" in overrides:  # JSON has made its keys text.
                with blame(BadInput, "`id2label` must map each class's number to its name"):
                    config.id2label = {int(index): name for index, name in config.id2label.items()}
        return config

    def _refuse_unknown_nested(self, config: Any, overrides: dict[str, Any]) -> None:
        """Refuse a misspelt setting of a nested config, such as `text_config`, which transformers would ignore."""
        for name, settings in overrides.items():
            part = getattr(config, name, None)
            if isinstance(part, transformers.PreTrainedConfig) and isinstance(settings, dict):
                for key in (each for each in settings if not hasattr(part, each)):
                    raise BadInput(f"The {name} of {self.name} has no {key!r}{suggestion(key, part.to_dict())}")

    def denies_ties(self, revision: str | None) -> bool:
        """Return whether `tie_word_embeddings` is false.

        This reads the file, since T5's config class and others reset it.
        """
        settings, _ = transformers.PreTrainedConfig.get_config_dict(self.config_folder(revision))
        return (settings | self.params.model_args).get("tie_word_embeddings") is False

    def own_class(self, revision: str | None, config: Any, name: str) -> Any:
        """Return the class in the repository's own code that has this name or stands for this auto class, or None."""
        for auto_class, reference in getattr(config, "auto_map", {}).items() if self._trusted else ():
            if name in (auto_class, str(reference).rpartition(".")[2]):
                return get_class_from_dynamic_module(reference, self.config_folder(revision))
        return None

    def named_architecture(self, revision: str | None, config: Any) -> Any:
        named = config.architectures[0] if config.architectures else None
        architecture = self.own_class(revision, config, named or "AutoModel") or (
            getattr(transformers, named, None) if named else transformers.MODEL_MAPPING[type(config)]
        )
        if architecture is None:  # The base model could be built, but its head would not be counted.
            raise BadInput(
                f"transformers has no {named}{suggestion(named or '', dir(transformers)) or '.'} "
                "Name the class in `model_args`, as `architectures: [NAME]`"
            )
        return architecture

    def weights(self, revision: str | None) -> Checkpoint | None:
        """Return exactly the files that transformers loads, once they are on this node."""
        if not (found := hf_files.weight_files(self.name, self.config(revision), partial(self._folder, revision))):
            return None
        folder, names = found
        if not self.params.model_uri:  # The hub's cache may hold other files from earlier jobs, so none are reported.
            return Checkpoint(tuple(folder / name for name in names), self.name)
        paths = tuple(self.inputs.file(self._own.uri + name) for name in names)
        return Checkpoint(paths, self.name, files_passed_over(self.name, names, self._own.names))

    def saved(self, revision: str | None, module: Any) -> hf_ties.Saved | None:
        """Return what the model's own weights hold, without downloading them from the hub."""
        if self.params.model_uri:
            own = self.weights(revision)
            return hf_ties.saved_in(own, module) if own else None
        if isinstance(
            file := huggingface_hub.try_to_load_from_cache(self.name, "model.safetensors", revision=revision), str
        ):
            return hf_ties.saved_in(Checkpoint((Path(file),), self.name), module)
        return hf_ties.saved_on_hub(self.name, revision)

    def tokenizer(self, folder: Path, **options: Any) -> Any:
        with blame(BadInput, f"Cannot load the tokenizer of {self.name}"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=self._trusted, **options)
        # Without its files a tokenizer still loads, and then reads every word as unknown.
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
            raise BadInput(f"{self.name} has no tokenizer files; save the tokenizer beside the model")
        return tokenizer

    def image_processor(self, folder: Path) -> Any:
        with blame(BadInput, f"Cannot load the image processor of {self.name}"):
            return transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=self._trusted)

    def audio_processor(self, folder: Path) -> Any:
        """Return the feature extractor and the tokenizer, without any language model that comes with them."""
        with blame(BadInput, f"Cannot load the feature extractor of {self.name}"):
            extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=self._trusted)
        return SimpleNamespace(feature_extractor=extractor, tokenizer=self.tokenizer(folder))

    def image_processor_or_default(self, revision: str | None, module: Any) -> Any:
        folder = self._validated(self._folder(revision, ["*processor_config.json", "config.json"]))
        if any(folder.glob("*processor_config.json")):
            return self.image_processor(folder)
        by_backend: Any = transformers.IMAGE_PROCESSOR_MAPPING[type(module.config)]
        return next(iter(by_backend.values()))()

    def any_processor(self, folder: Path) -> Any:
        """Return the model's processor or tokenizer.

        Return None if it has neither, since a custom task may bring its own.
        """
        with suppress(BadInput, OSError, ValueError):
            if not any(folder.glob("*processor_config.json")):
                return self.tokenizer(folder)
            return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=self._trusted)
        return None
