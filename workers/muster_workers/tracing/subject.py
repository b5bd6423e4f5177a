"""The model that a job looks into: built without weights where it can be, and with them where it must."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from muster.wire.analyze import OnePassParams
from muster_workers.context import RankContext
from muster_workers.failures import BadInput, JobFailure, blame, first_line
from muster_workers.models.sources import model_source
from muster_workers.models.weights import Checkpoint
from muster_workers.tracing.inputs import Input, described, run_on, shapes_only, with_values
from muster_workers.tracing.trace import Trace, trace_pass
from muster_workers.tracing.weightless import AllOnTheCpu, make_fake

MOST_REAL_ELEMENTS = 1_500_000_000
"""Past this, a model is never built in real memory just to be counted."""

logging.getLogger("torch._subclasses.fake_tensor").disabled = True  # it logs each error that it then raises


@dataclass
class Built:
    module: nn.Module
    devices: dict[str, str]
    """On which the model's code put each parameter. Here they are all on the CPU."""
    fake_mode: FakeTensorMode | None = None

    @contextmanager
    def running(self, inputs: list[Input]) -> Iterator[list[Tensor]]:
        """Gives the tensors to run it on."""
        with ExitStack() as modes:
            if self.fake_mode is None:
                yield with_values(inputs, self.module)
                return
            modes.enter_context(self.fake_mode)
            if set(self.devices.values()) - {"cpu"}:
                modes.enter_context(AllOnTheCpu(large_on="cpu"))
            yield shapes_only(inputs, "cpu")


class Subject:
    def __init__(self, params: OnePassParams, context: RankContext) -> None:
        self.source = model_source(params, context.inputs)
        self.revision = self.source.pin(with_weights=False)
        self.dtype: torch.dtype | None = getattr(torch, params.dtype) if params.dtype else None
        self.warnings: list[str] = []
        self._params = params
        self._context = context

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        return Checkpoint.at(self._params.weights, self._context.inputs) if self._params.weights else None

    @cached_property
    def sketch(self) -> nn.Module:
        """The model for its names and shapes. It may hold no data."""
        return self._first_build[0].module

    def real(self) -> nn.Module:
        """A new one on the CPU, with the checkpoint's weights or else random ones."""
        with blame(self.source.failure, f"Cannot build {self._params.model}"):
            if self.checkpoint:
                return self.source.restore(self.revision, self.checkpoint, self.dtype).eval()
        return self.build()

    def build(self) -> nn.Module:
        with blame(self.source.failure, f"Cannot build {self._params.model}"):
            return self.source.build(self.revision, self.dtype).eval()

    @cached_property
    def floats(self) -> torch.dtype:
        return next((each.dtype for each in self.sketch.parameters() if each.is_floating_point()), torch.float32)

    def inferred_inputs(self, *, quietly: bool = False) -> list[Input]:
        specs = self.source.example_inputs(self.sketch, self._params.batch_size, self._params.sequence_length)
        inputs = [
            each._replace(dtype=self.floats) if each.dtype.is_floating_point else each for each in map(Input.of, specs)
        ]
        if (doubt := self.source.doubt_about_inputs) and not quietly:
            self.warnings.append(f"Inferred {described(inputs)} {doubt}; give `inputs` to be sure")
        return inputs

    def cast(self, inputs: list[Input]) -> list[Input]:
        return [
            each._replace(dtype=self.dtype) if self.dtype and each.dtype.is_floating_point else each for each in inputs
        ]

    def traced(self, inputs: list[Input], *, inferred: bool, real: Callable[[], nn.Module]) -> tuple[Built, Trace]:
        """On shapes alone. If the model needs values, then on the one that `real` makes, and with a warning."""
        built, cause = self._first_build
        if built.fake_mode:
            try:
                return built, self.trace(built, inputs, inferred=inferred)
            except JobFailure as failure:
                if (cause := failure.__cause__) is None:
                    raise
                # The activations are a guess, since no pass has counted them.
                if elements_of(built.module) + 200 * sum(math.prod(each.shape) for each in inputs) > MOST_REAL_ELEMENTS:
                    raise type(failure)(
                        f"{failure} (on shapes alone; it is too large to try on real tensors)"
                    ) from cause
        built = Built(real(), built.devices)
        trace = self.trace(built, inputs, inferred=inferred)
        self.warnings.append(f"Traced on real tensors, since shapes alone failed: {first_line(cause or Exception())}")
        return built, trace

    def trace(self, built: Built, inputs: list[Input], *, inferred: bool) -> Trace:
        with self.blamed_on(inputs, inferred=inferred), built.running(inputs) as tensors, torch.no_grad():
            module = built.module
            return trace_pass(module, tensors, lambda: run_on(module, inputs, tensors), self._context.meter.beat)[0]

    @contextmanager
    def blamed_on(self, inputs: list[Input], *, inferred: bool) -> Iterator[None]:
        hint = " (inferred; give `inputs` if that is wrong)" if inferred else ""
        with blame(
            BadInput if inferred else self.source.failure, f"{self._params.model} fails on {described(inputs)}{hint}"
        ):
            yield

    @cached_property
    def _first_build(self) -> tuple[Built, BaseException | None]:
        """With the reason, if it had to be a real one."""
        ways = [self._build_noting_devices, self._build_on_meta]
        cause: BaseException | None = None
        for build in ways if self.source.places_layers else reversed(ways):
            try:
                module, devices = build()
                with blame(BadInput, "Cannot make the model's tensors fake"):
                    return Built(module, devices, make_fake(module)), None
            except JobFailure as failure:
                if (cause := failure.__cause__) is None:  # our own refusal, which real tensors would not change
                    raise
        module = self.build()
        return Built(module, {name: str(each.device) for name, each in module.named_parameters()}), cause

    def _build_on_meta(self) -> tuple[nn.Module, dict[str, str]]:
        with torch.device("meta"):
            module = self.build()
        return module, {name: "cpu" for name, _ in module.named_parameters()}

    def _build_noting_devices(self) -> tuple[nn.Module, dict[str, str]]:
        with AllOnTheCpu(large_on="meta") as placing:
            module = self.build()
        return module, {name: str(placing.device_of(each)) for name, each in module.named_parameters()}


def elements_of(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters() if not nn.parameter.is_lazy(each))
