"""`hf:REPO_OR_FOLDER`. A repository's own code is run only with `trust_remote_code`."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from muster.wire.analyze import InputSpec
from muster.wire.base import suggestion
from muster.wire.evaluate import Task
from muster.wire.models import ModelParams
from muster.wire.uris import upload_reference
from muster_workers.data.inputs import Inputs
from muster_workers.failures import BadInput, UserCodeFailed, blame
from muster_workers.models.base import ModelSource
from muster_workers.models.classifier import Classifier, Prepared, logits_in
from muster_workers.models.fingerprint import fingerprint
from muster_workers.models.hub import hub_file, hub_folder
from muster_workers.models.images import in_mode, mode_for
from muster_workers.models.vetting import vet
from muster_workers.models.weights import Checkpoint, refuse_random_layers, some_of

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken"]
_AUTO_CLASSES = {
    "text-classification": "AutoModelForSequenceClassification",
    "image-classification": "AutoModelForImageClassification",
}
_AUDIO_SAMPLES = 16_000  # one second

transformers.logging.disable_progress_bar()


class HuggingFace(ModelSource):
    def __init__(self, params: ModelParams, inputs: Inputs) -> None:
        super().__init__(params, inputs)
        self._trusted = params.trust_remote_code
        self.failure = UserCodeFailed if self._trusted else BadInput

    def pin(self, *, with_weights: bool) -> str:
        if not self.params.model_folder:
            return hub_file(self.name, "config.json", self.params.revision).parent.name
        if upload := upload_reference(self.name):
            return upload.sha256
        return fingerprint(self._own_folder)

    def build(self, revision: str | None) -> nn.Module:
        config = self._config(revision)
        named = config.architectures[0] if config.architectures else None
        architecture: Any = self._own_class(revision, config, named or "AutoModel") or (
            getattr(transformers, named, None) if named else transformers.MODEL_MAPPING[type(config)]
        )
        if architecture is None:  # the bare model would do, but its head would go uncounted
            raise BadInput(
                f"transformers has no {named}{suggestion(named or '', dir(transformers))} "
                "Name the class in `model_args`, as `architectures: [NAME]`"
            )
        module = architecture._from_config(config, dtype=torch.float32)
        if module._can_set_experts_implementation():
            module.set_experts_implementation("batched_mm")  # the others' work depends on real routing
        built: nn.Module = module
        return built

    def example_inputs(self, module: Any, batch_size: int, sequence_length: int) -> list[InputSpec]:
        config, accepted = module.config, inspect.signature(module.forward).parameters
        tokens = [batch_size, sequence_length]
        specs = []
        if module.main_input_name == "input_ids":
            positions = getattr(config, "max_position_embeddings", None)
            if positions and 0 < positions < sequence_length and _position_table(module):
                raise BadInput(f"{self.name} takes at most {positions} tokens; lower `sequence_length`")
            specs.append(InputSpec(name="input_ids", shape=tokens, dtype="int64"))
        elif module.main_input_name == "input_features" and hasattr(config, "max_source_positions"):
            frames = 2 * config.max_source_positions
            specs.append(InputSpec(name="input_features", shape=[batch_size, config.num_mel_bins, frames]))
        elif module.main_input_name == "input_values":
            specs.append(InputSpec(name="input_values", shape=[batch_size, _AUDIO_SAMPLES]))
        elif module.main_input_name != "pixel_values":
            raise BadInput(f"Cannot tell the shape of {self.name}'s {module.main_input_name}; give `inputs`")
        if "pixel_values" in accepted:
            specs.append(InputSpec(name="pixel_values", shape=[batch_size, *_image_shape(config)]))
        if config.is_encoder_decoder and "decoder_input_ids" in accepted:
            specs.append(InputSpec(name="decoder_input_ids", shape=tokens, dtype="int64"))
        return specs

    def classifier(self, task: Task, revision: str | None, checkpoint: Checkpoint | None) -> Classifier:
        folder = self._vetted(self._folder(revision, _SMALL_FILES))
        module, warnings = self._load(task, revision, checkpoint)
        classes = [module.config.id2label[index] for index in range(module.config.num_labels)]
        if task == "text-classification":
            return _TextClassifier(module, self._tokenizer(folder, module), classes, warnings)
        with blame(BadInput, f"Cannot load the image processor of {self.name}"):
            processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=self._trusted)
        mode = mode_for(_image_shape(module.config)[0]) or "RGB"

        def preprocess(image: Any) -> Any:
            return processor(in_mode(image, mode), return_tensors="pt")["pixel_values"][0]

        return Classifier(module, preprocess, classes, warnings)

    @cached_property
    def _own_folder(self) -> Path:
        folder = self.name.rstrip("/") + "/"  # which also opens an uploaded zip
        self.inputs.file(f"{folder}config.json")
        return self.inputs.file_or_folder(folder)

    def _folder(self, revision: str | None, patterns: list[str]) -> Path:
        return self._own_folder if self.params.model_folder else hub_folder(self.name, revision, patterns)

    def _config_folder(self, revision: str | None) -> Path:
        if self.params.model_folder or self._trusted:
            return self._folder(revision, ["config.json", "*.py"])
        return hub_file(self.name, "config.json", revision).parent

    def _vetted(self, folder: Path) -> Path:
        if not self._trusted:
            vet(folder, self.params.model_args, self.inputs)
        return folder

    def _config(self, revision: str | None) -> Any:
        folder = self._vetted(self._config_folder(revision))
        settings, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        if (
            "auto_map" in settings
            and settings.get("model_type") not in transformers.CONFIG_MAPPING
            and not self._trusted
        ):
            raise BadInput(f"{self.name} is made of its own code; to run it, set `trust_remote_code`")
        config: Any = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=self._trusted)
        if overrides := self.params.model_args:
            # Not as keywords of `from_pretrained`, which takes some of them for places to load from.
            config, unused = type(config).from_dict(settings, **overrides | {"return_unused_kwargs": True})
            for name in sorted(unused):
                raise BadInput(f"The config of {self.name} has no {name!r}{suggestion(name, config.to_dict())}")
        return config

    def _own_class(self, revision: str | None, config: Any, name: str) -> Any:
        """The class in the repository's own code that has this name, or stands for this auto class."""
        for auto_class, reference in getattr(config, "auto_map", {}).items() if self._trusted else ():
            if name in (auto_class, str(reference).rpartition(".")[2]):
                return get_class_from_dynamic_module(reference, self._config_folder(revision))
        return None

    def _architecture(self, task: Task, revision: str | None, config: Any) -> Any:
        auto_class = _AUTO_CLASSES[task]
        if own := self._own_class(revision, config, auto_class):
            return own
        heads = getattr(transformers, auto_class)._model_mapping
        if type(config) not in heads:
            raise BadInput(f"{self.name} is a {config.model_type} model, which cannot do {task}")
        choices = heads[type(config)] if isinstance(heads[type(config)], tuple) else (heads[type(config)],)
        return next((each for each in choices if each.__name__ in (config.architectures or [])), choices[0])

    def _load(self, task: Task, revision: str | None, checkpoint: Checkpoint | None) -> tuple[Any, list[str]]:
        config = self._config(revision)
        architecture = self._architecture(task, revision, config)
        if config.problem_type in ("regression", "multi_label_classification"):
            raise BadInput(f"{self.name} is made for {config.problem_type}, not for one label a sample")
        module, report = architecture.from_pretrained(
            None if checkpoint else self._weights_folder(revision),
            state_dict=checkpoint.tensors() if checkpoint else None,
            config=config,
            dtype=torch.float32,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # to be refused below, by name
        )
        origin = checkpoint.name if checkpoint else self.name
        refuse_random_layers(origin, [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])
        unused = sorted(report["unexpected_keys"])
        return module, [f"These weights of {origin} are not used: {some_of(unused)}"] if unused else []

    def _weights_folder(self, revision: str | None) -> Path:
        folder = self._folder(revision, ["model.safetensors*", "model-*.safetensors"])
        return folder if any(folder.glob("model*.safetensors")) else self._folder(revision, ["pytorch_model*.bin"])

    def _tokenizer(self, folder: Path, module: Any) -> Any:
        with blame(BadInput, f"Cannot load the tokenizer of {self.name}"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=self._trusted)
        # Without its files a tokenizer still loads, and then reads every word as unknown.
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
            raise BadInput(f"{self.name} has no tokenizer files; save the tokenizer beside the model")
        # A decoder finds each text's end by the config's padding id, so the two must agree.
        pad_id = getattr(module.config, "pad_token_id", None)
        if pad_id is not None and 0 <= pad_id < len(tokenizer):
            tokenizer.pad_token_id = pad_id
        else:
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            module.config.pad_token_id = tokenizer.pad_token_id
        if (positions := getattr(module.config, "max_position_embeddings", None) or 0) > 0:
            tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
        if table := _position_table(module):
            reserved = 0 if table.padding_idx is None else table.padding_idx + 1
            tokenizer.model_max_length = min(tokenizer.model_max_length, table.num_embeddings - reserved)
            tokenizer.padding_side = "right"  # padding on the left would move every token's position
        return tokenizer


@dataclass
class _TextClassifier(Classifier):
    """Its `preprocess` is a tokenizer, and a batch is padded to its longest text."""

    preprocess: Any

    def prepare(self, sample: str) -> Prepared:
        encoded = self.preprocess(sample, verbose=False)
        truncated = len(encoded["input_ids"]) > self.preprocess.model_max_length
        if truncated:
            encoded = self.preprocess(sample, truncation=True)
        return Prepared(dict(encoded), len(encoded["input_ids"]), truncated)

    def logits(self, batch: Sequence[Prepared]) -> torch.Tensor:
        padded = self.preprocess.pad([sample.value for sample in batch], return_tensors="pt")
        return logits_in(self.module(**padded.to(self.device)), len(batch))


def _position_table(module: nn.Module) -> nn.Embedding | None:
    """The learned positions, which bound the length of a text, if the model has them."""
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Embedding) and name.endswith(("position_embeddings", "wpe")):
            return layer
    return None


def _image_shape(config: Any) -> list[int]:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = getattr(vision, "image_size", 224)
    return [getattr(vision, "num_channels", 3), *([size, size] if isinstance(size, int) else size)]
