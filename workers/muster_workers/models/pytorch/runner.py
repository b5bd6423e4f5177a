"""Gives a loaded model, which the cache may share between jobs, the protocol of a capability for one job."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, NoReturn, TypeVar

import torch
from torch import nn

from muster_workers.base.failures import JobFailure, blame, on_out_of_memory
from muster_workers.models.backend import OpenOptions
from muster_workers.models.capabilities import ModelFacts
from muster_workers.models.pytorch.loaded import LoadedModel

L = TypeVar("L", bound=LoadedModel)


class Runner(Generic[L]):
    def __init__(
        self, name: str, loaded: L, facts: ModelFacts, failure: type[JobFailure], options: OpenOptions
    ) -> None:
        self.facts = facts
        self._name = name
        self._loaded = loaded
        self._failure = failure
        self._options = options

    @contextmanager
    def running(self, sample: str) -> Iterator[None]:
        with (
            on_out_of_memory(f"Out of memory on {self._loaded.device}; {self._options.advice_on_memory}"),
            blame(self._failure, f"The model raised on the batch with {sample}"),
            torch.inference_mode(),
        ):
            yield

    def _refuse_non_finite(self, sample: str) -> NoReturn:
        raise self._failure(
            f"The model gives NaN or infinite values for the sample {sample} in {self._options.dtype}; "
            "check its weights and `dtype`"
        )


class ModuleRunner(Runner[LoadedModel]):
    @property
    def module(self) -> nn.Module:
        module = self._loaded.module
        if not hasattr(module, "preprocess"):
            vars(module)["preprocess"] = self._loaded.preprocess  # setattr would make a transform a layer.
        return module
