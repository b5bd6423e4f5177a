"""`python:MODULE:FACTORY`, a function in the user's own code that returns an `nn.Module`."""

import importlib
import importlib.machinery
import importlib.util
import sys
import zipfile
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from muster.wire.analyze import InputSpec
from muster.wire.base import suggestion
from muster.wire.evaluate import Task
from muster_workers.failures import BadInput, UserCodeFailed, blame
from muster_workers.models.base import ModelSource
from muster_workers.models.classifier import Classifier
from muster_workers.models.fingerprint import fingerprint
from muster_workers.models.images import to_unit_tensor
from muster_workers.models.weights import Checkpoint, some_of


class Factory(ModelSource):
    """It changes the process for good, which is why a gang that ran one is never reused."""

    failure = UserCodeFailed

    def pin(self, *, with_weights: bool) -> str:
        self._function()  # imported now, outside any device context
        return fingerprint(self._code)

    def build(self, revision: str | None, seed: int = 0) -> nn.Module:
        function = self._function()
        torch.manual_seed(seed)  # so that all ranks build the same model
        with blame(UserCodeFailed, f"{self.name} raised"):
            module = function(**self.params.model_args)
        if not isinstance(module, nn.Module):
            raise UserCodeFailed(f"{self.name} must return a torch.nn.Module, not {type(module).__name__}")
        return module

    def example_inputs(self, module: nn.Module, batch_size: int, sequence_length: int) -> list[InputSpec]:
        match _first_layer(module):
            case nn.Linear(in_features=width) if width:
                return [InputSpec(shape=[batch_size, width])]
            case nn.Conv2d(in_channels=channels) if channels:
                return [InputSpec(shape=[batch_size, channels, 224, 224])]
            case nn.Conv1d(in_channels=channels) if channels:
                return [InputSpec(shape=[batch_size, channels, sequence_length])]
            case nn.Embedding():
                return [InputSpec(shape=[batch_size, sequence_length], dtype="int64")]
            case nn.RNNBase(input_size=width) | nn.MultiheadAttention(embed_dim=width) as layer:
                steps = [batch_size, sequence_length] if layer.batch_first else [sequence_length, batch_size]
                return [InputSpec(shape=[*steps, width])]
        raise BadInput(f"Cannot tell what {self.name} takes from its first layer; give `inputs`")

    def classifier(self, task: Task, revision: str | None, checkpoint: Checkpoint | None) -> Classifier:
        module = self.build(revision)
        warnings = []
        if checkpoint:
            checkpoint.load_into(module)
        elif random_layers := self._random_layers(module):
            warnings.append(
                f"{self.name} leaves {some_of(random_layers)} randomly initialised (here with seed 0), "
                "so these scores are those of an untrained model; give `weights`"
            )
        preprocess, classes = self._carried(module, "preprocess"), self._carried(module, "classes")
        if preprocess is None:
            if task != "image-classification":
                raise BadInput(f"For {task}, {self.name} needs a `preprocess` that turns a text into a tensor")
            preprocess = partial(to_unit_tensor, channels=getattr(_first_layer(module), "in_channels", None))
        return Classifier(module, preprocess, None if classes is None else _in_order(classes), warnings)

    def _carried(self, module: nn.Module, name: str) -> Any:
        value = getattr(self._python_module, name, getattr(module, name, None))
        # A count of classes, or a layer that `forward` runs itself, merely shares the name.
        return None if isinstance(value, int) or any(value is layer for layer in module.children()) else value

    def _random_layers(self, module: nn.Module) -> list[str]:
        """The weights that come out otherwise under another seed."""
        if torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(0).get_state()):
            return []
        other = dict(self.build(None, seed=1).named_parameters())
        return [
            name
            for name, weight in module.named_parameters()
            if nn.parameter.is_lazy(weight) or not torch.allclose(weight, other[name], 0, 0, equal_nan=True)
        ]

    def _function(self) -> Any:
        module, name = self._python_module, self.name.partition(":")[2]
        if not callable(getattr(module, name, None)):
            functions = [each for each, value in vars(module).items() if callable(value)]
            raise BadInput(f"{module.__name__} has no function {name!r}{suggestion(name, functions)}")
        return getattr(module, name)

    @cached_property
    def _code(self) -> Path:
        return self.inputs.file_or_folder(self.params.code or "")

    @cached_property
    def _python_module(self) -> ModuleType:
        name = self.name.partition(":")[0]
        package = name.partition(".")[0]
        for folder in self._roots():
            if spec := importlib.machinery.PathFinder.find_spec(package, [str(folder)]):
                break
        else:
            beside = [self._code.stem] if self._code.suffix == ".py" else []
            raise BadInput(f"{self.params.code} has no module {package!r}{suggestion(package, beside)}")
        sys.path.insert(0, str(folder))
        sys.dont_write_bytecode = True  # the folder is the user's
        with blame(UserCodeFailed, f"Importing {name} raised"):
            # From its spec, since a plain import would give any module of that name that is already loaded.
            sys.modules[package] = importlib.util.module_from_spec(spec)
            if spec.loader:
                spec.loader.exec_module(sys.modules[package])
            return importlib.import_module(name)

    def _roots(self) -> list[Path]:
        """The folders in which the module may lie."""
        if self._code.is_dir():
            return [self._code, *([self._code.parent] if (self._code / "__init__.py").exists() else [])]
        if self._code.suffix == ".py":
            return [self._code.parent]
        if not zipfile.is_zipfile(self._code):
            raise BadInput(f"{self.params.code} is not a .py file, a folder or a zip")
        folder = self.inputs.unzipped(self._code, self._code.name)
        # Zipping a folder puts everything one level down.
        return [folder, *sorted(child for child in folder.iterdir() if child.is_dir())]


def _first_layer(module: nn.Module) -> nn.Module | None:
    return next((layer for layer in module.modules() if list(layer.parameters(recurse=False))), None)


def _in_order(classes: Any) -> list[str]:
    """The names in a list, or in a mapping between names and indices."""
    if isinstance(classes, set | frozenset):
        raise UserCodeFailed("`classes` is a set, which has no order; make it a list")
    if isinstance(classes, dict):
        names = classes if all(isinstance(key, int) for key in classes) else {i: name for name, i in classes.items()}
        classes = [names[index] for index in range(len(names))]
    return list(map(str, classes))
