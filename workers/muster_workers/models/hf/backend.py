"""`hf:REPO_OR_FOLDER`. A repository's own code is run only with `trust_remote_code`."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from muster.wire.kinds.analyze import InputSpec
from muster.wire.models import ModelParams
from muster.wire.specs import Capability
from muster_workers.base.failures import BadInput, UserCodeFailed, first_line
from muster_workers.base.torch_internals import convert_tensors
from muster_workers.data.inputs import Inputs
from muster_workers.models.checkpoints.checkpoint import Checkpoint
from muster_workers.models.checkpoints.expected import Expected, refuse_random_layers, some_of
from muster_workers.models.checkpoints.files import ADAPTER_CONFIG
from muster_workers.models.checkpoints.sentence_files import MODULES, Files
from muster_workers.models.hf import heads
from muster_workers.models.hf import images as hf_images
from muster_workers.models.hf import inputs as hf_inputs
from muster_workers.models.hf import names as hf_names
from muster_workers.models.hf import preprocessing as hf_preprocessing
from muster_workers.models.hf import text as hf_text
from muster_workers.models.hf import ties as hf_ties
from muster_workers.models.hf.adapters import params_of_base
from muster_workers.models.hf.detection import detector
from muster_workers.models.hf.embedding import GUESSED_POOLING, image_features, text_embedder
from muster_workers.models.hf.language import language_model
from muster_workers.models.hf.repository import Repository
from muster_workers.models.hf.sentence_modules import sentence_modules
from muster_workers.models.hf.speech import transcriber
from muster_workers.models.hf.windows import with_fast_tokenizer
from muster_workers.models.pytorch.adapters import Adapter, NoAdapter
from muster_workers.models.pytorch.backend import OF_IMAGES, LoadRequest, TorchBackend, Tracer
from muster_workers.models.pytorch.casting import keep_in_float32
from muster_workers.models.pytorch.class_names import two_or_more
from muster_workers.models.pytorch.classifier import LoadedClassifier
from muster_workers.models.pytorch.device_map import devices_by_name, remove_hooks
from muster_workers.models.pytorch.images import mode_for, require_size
from muster_workers.models.pytorch.inputs import Input
from muster_workers.models.pytorch.loaded import LoadedModel
from muster_workers.models.pytorch.weightless import forget_cached_tensors

_GENERATION = "generation_config.json"
_PEFT_TASKS = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
}

transformers.logging.disable_progress_bar()


class HuggingFace(TorchBackend):
    loads_leniently = True

    def __init__(self, params: ModelParams, inputs: Inputs) -> None:
        super().__init__(params, inputs)
        self._named = Repository(params, inputs)
        """What `model` names, which may be an adapter."""
        self.failure = UserCodeFailed if params.trust_remote_code else BadInput
        self._untied: dict[str, str] = {}

    @cached_property
    def adapter(self) -> Adapter | None:
        if self.params.adapter and self._own_adapter:
            raise BadInput(f"{self.name} is an adapter itself, so it cannot take `adapter`; give its base as `model`")
        return self._own_adapter or super().adapter

    @cached_property
    def base_params(self) -> ModelParams:
        params, adapter = self.params, self.adapter
        if adapter and self._own_adapter:
            params = params_of_base(params, adapter, self.inputs)
        if adapter and adapter.classes and not {"num_labels", "id2label"} & params.model_args.keys():
            base = Repository(params, self.inputs)
            if adapter.id2label or base.config(base.resolve_revision()).num_labels != adapter.classes:
                head = {"id2label": adapter.id2label} if adapter.id2label else {"num_labels": adapter.classes}
                params = params.model_copy(update={"model_args": params.model_args | head})
        return params

    @cached_property
    def _own_adapter(self) -> Adapter | None:
        """The adapter that `model` stands for. Weights beside one may have it merged in, so it never goes on those."""
        params, named = self.params, self._named
        try:
            adapter = named.adapter()
        except NoAdapter:
            if named.is_whole_model():
                return None
            raise
        if adapter and (params.adapter or params.weights):
            return None if named.is_whole_model() else adapter
        if adapter and params.model_uri and named.is_whole_model():
            raise BadInput(
                f"{self.name} holds a model's weights and an adapter, which may or may not be merged into them. "
                "Give their file as `weights` to use them alone, or the folder also as `adapter` to put it on them"
            )
        return adapter

    @cached_property
    def _repository(self) -> Repository:
        return self._named if self.base_params is self.params else Repository(self.base_params, self.inputs)

    def left_to_adapter(self) -> list[str]:
        return self.adapter.whole_weights if self.adapter and self.adapter.has_head else []

    def resolve_revision(self, *, with_weights: bool) -> str:
        return self._repository.resolve_revision()

    def build(self, revision: str | None, dtype: torch.dtype | None = None) -> nn.Module:
        config = self._repository.config(revision)
        architecture = self._named_architecture(revision, config)
        module: nn.Module = architecture._from_config(config, dtype=dtype or torch.float32)
        keep_in_float32(module, dtype or torch.float32)
        hf_ties.untie(module, self._untied)
        return module

    def match_weights(self, module: Any, revision: str | None, checkpoint: Checkpoint | None) -> list[str]:
        warnings = []
        if getattr(module.config, "quantization_config", None):
            warnings.append(f"{self.name} is quantised, but its layers and their bytes are counted as plain ones")
        if getattr(module, "all_tied_weights_keys", None):  # A repository's own code may lack this attribute.
            self._untied = hf_ties.ties_of_head(module) if self._repository.denies_ties(revision) else {}
            try:
                if (
                    saved := hf_ties.saved_in(checkpoint, module)
                    if checkpoint
                    else self._repository.saved(revision, module)
                ):
                    self._untied = hf_ties.kept_apart(module, saved)
            except Exception as error:
                if checkpoint:
                    raise
                warnings.append(
                    f"The config alone says which weights are tied, since they cannot be read: {first_line(error)}"
                )
            hf_ties.untie(module, self._untied)
        return warnings

    def restore(self, revision: str | None, checkpoint: Checkpoint, dtype: torch.dtype | None) -> nn.Module:
        request = LoadRequest(Capability.TORCH_MODULE, revision, checkpoint, dtype or torch.float32)
        module: nn.Module = self._load(request)[0]
        return module

    def declared_dtype(self, revision: str | None) -> torch.dtype | None:
        dtype = self._repository.config(revision).dtype
        return dtype if isinstance(dtype, torch.dtype) else None

    def own_checkpoint(self, revision: str | None) -> Checkpoint | None:
        return self._repository.own_checkpoint(revision)

    def layouts(self, module: nn.Module) -> Sequence[Mapping[str, Any]]:
        return hf_names.layouts(module)

    def expected(self, module: Any, names: Collection[str]) -> Expected:
        # transformers loads a checkpoint that contradicts its config's ties, but other programs would tie it.
        denying = module.config.to_dict() | {"tie_word_embeddings": False}
        could_deny = self._untied and not type(module.config).from_dict(denying).tie_word_embeddings
        expected, supplied = (
            hf_names.expected(module, names, self._untied if could_deny else {}),
            self.left_to_adapter(),
        )
        return expected._replace(may_lack=lambda name: name in supplied or expected.may_lack(name))

    def example_inputs(self, module: Any, batch_size: int, sequence_length: int) -> list[InputSpec]:
        specs, self.input_caveat = hf_inputs.example_inputs(module, self.name, batch_size, sequence_length)
        return specs

    def with_images(
        self, module: Any, revision: str | None, inputs: list[Input], trace: Tracer, *, inferred: bool
    ) -> list[Input]:
        if not hf_images.needs_more_than_pixels(module):
            return inputs
        if not inferred:
            return hf_images.with_image_tokens(module, inputs, trace)
        with_image = hf_images.with_an_image(
            module, inputs, lambda: self._repository.image_processor_or_default(revision, module), trace
        )
        if with_image and hf_inputs.image_token(module.config) is not None:
            self.input_caveat = "for one image in each sample, whose tokens come on top of `sequence_length`"
        elif not with_image and all(each.name != "pixel_values" for each in inputs):
            self.input_caveat = "for text alone, so nothing that sees images is run"
        return with_image or inputs

    def load(self, request: LoadRequest) -> LoadedModel:
        folder = self._repository.small_files(request.revision)
        module, warnings, files = self._load(request)
        loaded = self._for_capability(module, folder, request)
        files = [*files, *loaded.weight_files]
        return replace(loaded, warnings=[*warnings, *loaded.warnings], weight_files=files, casts_itself=True)

    def with_module(self, base: LoadedModel, adapted: Any, request: LoadRequest) -> LoadedModel:
        """Take the tokenizer, the processor or the files of sentence-transformers that lie beside the adapter.

        It was trained with those, and they may have more tokens, another size of image or another pooling.
        """
        adapter, capability, warnings = self.adapter, request.capability, list(base.warnings)
        assert adapter is not None
        heads.require_one_label(capability, adapter.head_config.get("problem_type"), adapter.classes or 0, adapter.name)
        if capability is Capability.EXTRACT_ANSWERS and adapter.saw_no_token_types:
            adapted.register_forward_pre_hook(_without_token_types, with_kwargs=True)
        is_named = adapter.id2label or "id2label" in self.params.model_args or getattr(self.params, "classes", None)
        if adapter.classes and not is_named:
            warnings.append(f"{adapter.name} brings a head but no names for its classes; give `classes` to be sure")
        if not adapter.has_tokenizer and _vocabulary_size(adapted) != _vocabulary_size(base.module):
            warnings.append(f"{adapter.name} resizes the embeddings but has no tokenizer, so the base's is used")
        if has_modules := capability is Capability.EMBED_TEXTS and MODULES in adapter.beside:
            warnings = [each for each in warnings if GUESSED_POOLING not in each]
        has_preprocessing = _has_preprocessing(adapter, capability)
        if not (has_preprocessing or has_modules):
            return replace(base, module=adapted, warnings=warnings)
        folder = self._files_beside(adapter) if has_preprocessing else self._repository.small_files(request.revision)
        own = self._for_capability(adapted, folder, request, adapter.beside.get if has_modules else None)
        kept = ("weight_files", "sha256", "weights_key", "weights_prefix", "device", "dtype")
        return replace(own, warnings=warnings, **{name: getattr(base, name) for name in kept})

    def _files_beside(self, adapter: Adapter) -> Path:
        """Return a folder that has the tokenizer and the processors that were saved with the adapter."""
        name = self.params.adapter or self.name
        if name.startswith("hf://"):
            name = name.removeprefix("hf://").partition("@")[0]
        beside = Repository(self.params.model_copy(update={"model": f"hf:{name}"}), self.inputs)
        return beside.small_files(None if beside.params.model_uri else adapter.config_file.parent.name)

    def _for_capability(
        self, module: Any, folder: Path, request: LoadRequest, sentence_files: Files | None = None
    ) -> LoadedModel:
        repository, name = self._repository, self.name
        if request.capability in (Capability.GENERATE, Capability.TRANSCRIBE) and (folder / _GENERATION).exists():
            # transformers reads it only beside the model's own weights.
            module.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        match request.capability:
            case Capability.TORCH_MODULE:
                return LoadedModel(module, repository.any_processor(folder))
            case Capability.LOG_LIKELIHOOD | Capability.GENERATE:
                return language_model(module, repository.tokenizer(folder), name)
            case Capability.CLASSIFY_TEXTS:
                return hf_text.classifier(module, repository.tokenizer(folder), _classes(module))
            case Capability.CLASSIFY_IMAGES:
                return self._image_model(module, folder, _classes(module), request)
            case Capability.EMBED_TEXTS:
                modules = sentence_modules(sentence_files or partial(repository.file, request.revision), name)
                return text_embedder(module, repository.tokenizer(folder), modules, name)
            case Capability.EMBED_IMAGES:
                return replace(self._image_model(module, folder, None, request), call=image_features)
            case Capability.EXTRACT_ANSWERS:
                return with_fast_tokenizer(module, repository.tokenizer(folder), name)
            case Capability.CLASSIFY_TOKENS:
                # Byte-level tokenizers spell a word otherwise at the start of a text, where each word would now be.
                return with_fast_tokenizer(module, repository.tokenizer(folder, add_prefix_space=True), name)
            case Capability.DETECT_OBJECTS:
                return detector(module, repository.image_processor(folder))
            case Capability.TRANSCRIBE:
                return transcriber(module, repository.audio_processor(folder))

    def _named_architecture(self, revision: str | None, config: Any) -> Any:
        """Return the class that the config names, or the one that the adapter was trained on."""
        mapping = _PEFT_TASKS.get(str(self.adapter and self.adapter.settings.get("task_type")))
        if mapping and type(config) in (table := getattr(transformers, mapping)):
            return table[type(config)]
        return self._repository.named_architecture(revision, config)

    def _architecture(self, request: LoadRequest, config: Any) -> Any:
        if request.capability is Capability.TORCH_MODULE:
            return self._named_architecture(request.revision, config)
        own = self._repository.own_class(request.revision, config, heads.auto_class_for(request.capability, config))
        return own or heads.library_class(request.capability, config, self.name, request.purpose)

    def _load(self, request: LoadRequest) -> tuple[Any, list[str], list[Path]]:
        """Return the module with its weights, warnings about them, and the files of the model's own that it read."""
        config, checkpoint = self._repository.config(request.revision), request.checkpoint
        architecture = self._architecture(request, config)
        own = None if checkpoint else self._repository.weights(request.revision)
        is_dequantized = _have_dequantized(config)
        folder = self._repository.config_folder(request.revision)
        # transformers would itself load an adapter that lies in the folder.
        given = checkpoint or (own if (folder / ADAPTER_CONFIG).exists() else None)

        @cache
        def skeleton() -> nn.Module:
            with torch.device("meta"):
                built: nn.Module = architecture._from_config(copy.deepcopy(config), dtype=request.dtype)
            forget_cached_tensors(built)
            return built

        module, report = architecture.from_pretrained(
            None if given else folder,
            state_dict=dict(given.weights_for(hf_names.layouts(skeleton())).state) if given else None,
            device_map=_device_map(skeleton, request.devices),
            config=config,
            dtype=request.dtype,
            weights_only=True,
            use_kernels=False,  # They are code from the hub.
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # Mismatched weights are refused below, by name.
        )
        if is_dequantized:  # Some versions of transformers widen to bfloat16, whatever the dtype.
            convert_tensors(module, lambda each: each.to(request.dtype) if each.dtype == torch.bfloat16 else each)
        if len(request.devices) > 1:  # `place` adds the hooks that every model on several GPUs gets.
            remove_hooks(module)
        origin = checkpoint.name if checkpoint else self._repository.name
        missing = heads.without_unused(module, request.capability, report["missing_keys"])
        random = {*missing, *(name for name, *_ in report["mismatched_keys"])}
        refuse_random_layers(origin, random.difference(self.left_to_adapter()))
        unused = sorted(heads.worth_a_warning(request.capability, report["unexpected_keys"]))
        warnings = [f"These weights of {origin} are not used: {some_of(unused)}"] if unused else []
        return module, [*(own.chosen if own else ()), *warnings], list(own.paths) if own else []

    def _image_model(
        self, module: Any, folder: Path, classes: list[str] | None, request: LoadRequest
    ) -> LoadedClassifier:
        mode = mode_for(hf_inputs.image_shape(module.config)[0]) or "RGB"
        preprocessing = hf_preprocessing.preprocessing(
            self._repository.image_processor(folder), module, mode, request.image_size
        )
        require_size(self.params.model, module, preprocessing, request.image_size, request.dtype)
        return LoadedClassifier(
            module, preprocessing.transform, classes=classes, preprocessing=preprocessing.description
        )


def _classes(module: Any) -> list[str] | None:
    return two_or_more(heads.class_names(module))


def _has_preprocessing(adapter: Adapter, capability: Capability) -> bool:
    """Return whether all that prepares the capability's inputs lies beside the adapter."""
    if capability in OF_IMAGES:
        return adapter.has_processor
    return adapter.has_tokenizer and (adapter.has_processor or capability is not Capability.TRANSCRIBE)


def _without_token_types(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {name: value for name, value in kwargs.items() if name != "token_type_ids"}


def _vocabulary_size(module: Any) -> int | None:
    return getattr(module.config.get_text_config(), "vocab_size", None)


def _have_dequantized(config: Any) -> bool:
    """Have FP8 and MXFP4 weights widened as they load, and return whether there are any.

    transformers would otherwise run them with kernels from the hub.
    """
    settings = getattr(config, "quantization_config", None)
    if not isinstance(settings, dict) or settings.get("quant_method") not in ("fp8", "mxfp4"):
        return False
    config.quantization_config = settings | {"dequantize": True}
    return True


def _device_map(skeleton: Callable[[], nn.Module], devices: Sequence[torch.device]) -> dict[str, torch.device] | None:
    """Return where each weight goes. transformers then reads one at a time from its file straight onto that device."""
    if len(devices) > 1:
        return devices_by_name(skeleton(), list(devices))
    return {"": devices[0]} if devices and devices[0].type != "cpu" else None
