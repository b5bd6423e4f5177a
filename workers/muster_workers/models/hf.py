"""`hf:REPO_OR_FOLDER`. A repository's own code is never run."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from muster.wire.analyze import InputSpec
from muster.wire.base import suggestion
from muster.wire.evaluate import Task
from muster_workers.failures import BadInput, blame
from muster_workers.models.base import ModelSource
from muster_workers.models.classifier import Classifier, Prepared, logits_in
from muster_workers.models.fingerprint import fingerprint
from muster_workers.models.hub import hub_file, hub_folder
from muster_workers.models.images import in_mode, mode_for
from muster_workers.models.weights import Checkpoint, refuse_random_layers, some_of

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken"]
_AUDIO_SAMPLES = 16_000  # one second

transformers.logging.disable_progress_bar()


class HuggingFace(ModelSource):
    def pin(self, *, with_weights: bool) -> str:
        if not self._is_folder:
            return hub_file(self.name, "config.json", self.params.revision).parent.name
        self.inputs.file(f"{self.name}/config.json")
        return fingerprint(Path(self.name))

    def build(self, revision: str | None) -> nn.Module:
        config = self._config(revision)
        named = config.architectures[0] if config.architectures else None
        architecture: Any = getattr(transformers, named, None) if named else transformers.MODEL_MAPPING[type(config)]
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
        folder = self._folder(revision, _SMALL_FILES)
        module, warnings = self._load(task, revision, checkpoint)
        classes = [module.config.id2label[index] for index in range(module.config.num_labels)]
        if task == "text-classification":
            return _TextClassifier(module, self._tokenizer(folder, module), classes, warnings)
        with blame(BadInput, f"Cannot load the image processor of {self.name}"):
            processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        mode = mode_for(_image_shape(module.config)[0]) or "RGB"

        def preprocess(image: Any) -> Any:
            return processor(in_mode(image, mode), return_tensors="pt")["pixel_values"][0]

        return Classifier(module, preprocess, classes, warnings)

    @property
    def _is_folder(self) -> bool:
        return self.name.startswith("/")

    def _folder(self, revision: str | None, patterns: list[str]) -> Path:
        return Path(self.name) if self._is_folder else hub_folder(self.name, revision, patterns)

    def _config(self, revision: str | None) -> Any:
        folder = self.name if self._is_folder else hub_file(self.name, "config.json", revision).parent
        arguments: dict[str, Any] = self.params.model_args
        config, unused = transformers.AutoConfig.from_pretrained(
            folder, **arguments | {"return_unused_kwargs": True, "trust_remote_code": False}
        )
        for name in sorted(unused.keys() & arguments.keys()):
            raise BadInput(f"The config of {self.name} has no {name!r}{suggestion(name, config.to_dict())}")
        return config

    def _load(self, task: Task, revision: str | None, checkpoint: Checkpoint | None) -> tuple[Any, list[str]]:
        config = self._config(revision)
        heads: Any = (
            transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
            if task == "text-classification"
            else transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        )
        if type(config) not in heads:
            raise BadInput(f"{self.name} is a {config.model_type} model, which cannot do {task}")
        if config.problem_type in ("regression", "multi_label_classification"):
            raise BadInput(f"{self.name} is made for {config.problem_type}, not for one label a sample")
        choices = heads[type(config)] if isinstance(heads[type(config)], tuple) else (heads[type(config)],)
        architecture = next((each for each in choices if each.__name__ in (config.architectures or [])), choices[0])
        module, report = architecture.from_pretrained(
            None if checkpoint else self._weights_folder(revision),
            state_dict=checkpoint.tensors() if checkpoint else None,
            config=config,
            dtype=torch.float32,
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
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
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
