"""`exported:URI`, a file from `torch.export.save`. Loading one can run code, so it is trusted like a factory."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from muster.wire.kinds.analyze import InputSpec
from muster.wire.redaction import redact_uri
from muster.wire.specs import Capability
from muster_workers.base.failures import BadInput, blame
from muster_workers.base.hashing import file_sha256
from muster_workers.data.inputs import file_name
from muster_workers.models.python.backend import Factory
from muster_workers.models.pytorch.backend import OF_IMAGES, LoadRequest
from muster_workers.models.pytorch.casting import compute_dtype, has_kept_tensors
from muster_workers.models.pytorch.loaded import LoadedModel
from muster_workers.models.pytorch.tensors import dtype_name


class Exported(Factory):
    """Loads an exported program.

    `code` may be a .py file with `preprocess` and `classes`, as a factory's module has.
    """

    is_built_by_user_code = False
    places_layers = False
    input_caveat = ""
    _device = torch.device("cpu")

    def use_devices(self, devices: list[torch.device]) -> list[torch.device]:
        """A program's operators name their device, so it is built on one and cannot be spread."""
        self._device = devices[0]
        return devices[:1]

    def resolve_revision(self, *, with_weights: bool) -> str:
        return file_sha256(self.inputs.file(self.name))

    def build(self, revision: str | None, dtype: torch.dtype | None = None, seed: int = 0) -> nn.Module:
        program = self._read()
        with _with_real_tensors():
            program = move_to_device_pass(program, self._device)
            module: nn.Module = program.module()
            with suppress(Exception):  # Restore the modules' names and nesting, where torch can.
                module = torch.export.unflatten(program)
        if dtype and compute_dtype(module) not in (None, dtype):
            raise BadInput(
                f"An exported model keeps the dtype that it was exported with; it is not {dtype_name(dtype)}"
            )
        module.train = lambda mode=True: module  # type: ignore[method-assign]
        module.eval = lambda: module  # type: ignore[method-assign]
        return module

    def example_inputs(self, module: nn.Module, batch_size: int, sequence_length: int) -> list[InputSpec]:
        """Return the inputs that the program was exported with.

        Only the batch size can differ, where the program allows.
        """
        program = self._program
        nodes = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
        values = [node.meta["val"] for node in nodes if node.op == "placeholder"]
        keywords: list[str] = program.call_spec.in_spec.child(1).context
        names = [None] * (len(values) - len(keywords)) + keywords
        return [
            InputSpec.model_validate(
                {"name": name, "dtype": dtype_name(value.dtype), "shape": _extents(value, batch_size)}
            )
            for name, value in zip(names, values, strict=True)
        ]

    def load(self, request: LoadRequest) -> LoadedModel:
        module, warnings = self.build(request.revision, request.dtype), []
        if request.checkpoint:
            request.checkpoint.load_into(module)
        first = self.example_inputs(module, 1, 1)[0]
        if (keyword := first.name) and request.capability is not Capability.TORCH_MODULE:
            module.register_forward_pre_hook(lambda _, args, __: ((), {keyword: args[0]}), with_kwargs=True)
        if request.capability in OF_IMAGES and self._attribute(module, "preprocess") is None:
            warnings.append(
                "Images went in from 0 to 1, not normalised; if the model needs more, give `code` with a `preprocess`"
            )
        takes = getattr(torch, first.dtype)
        return replace(
            self._for_task(module, request, warnings),
            casts_itself=True,
            cast_kept_tensors=has_kept_tensors(module, request.dtype),
            input_dtype=takes if takes.is_floating_point else None,
        )

    @cached_property
    def _program(self) -> ExportedProgram:
        return self._read()

    def _read(self) -> ExportedProgram:
        with (
            blame(BadInput, f"{redact_uri(self.name)} is not a program that torch.export can load"),
            self.inputs.file(self.name).open("rb") as file,
            _with_real_tensors(),
        ):
            return torch.export.load(file)

    def _channels(self, module: nn.Module) -> int | None:
        shape = self.example_inputs(module, 1, 1)[0].shape
        return shape[1] if len(shape) == 4 else None

    def _attribute(self, module: nn.Module, name: str) -> Any:
        if not (self.params.code or "").endswith(".py"):
            return None
        return getattr(self.code.module(PurePosixPath(file_name(self.params.code or "")).stem), name, None)


def _extents(value: torch.Tensor, batch_size: int) -> list[int]:
    extents: list[Any] = list(value.shape)
    return [
        each if isinstance(each, int) else each.node.hint if axis else batch_size for axis, each in enumerate(extents)
    ]


@contextmanager
def _with_real_tensors() -> Iterator[None]:
    """Ignore any default device that a caller has set, since the file brings its own tensors."""
    with torch.DisableTorchFunction(), warnings.catch_warnings(action="ignore"):
        yield
