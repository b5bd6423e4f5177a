"""What a source of models implements."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import nn

from muster.wire.analyze import InputSpec
from muster.wire.evaluate import Task
from muster.wire.models import ModelParams
from muster_workers.data.inputs import Inputs
from muster_workers.failures import BadInput, JobFailure
from muster_workers.models.loaded import Loaded
from muster_workers.models.weights import Checkpoint
from muster_workers.user_code import UserCode


class Need(NamedTuple):
    """What a model is loaded for, and from."""

    task: Task
    revision: str | None
    checkpoint: Checkpoint | None
    dtype: torch.dtype


class ModelSource(ABC):
    failure: type[JobFailure] = BadInput
    """Whose fault it is when the model raises."""

    def __init__(self, params: ModelParams, inputs: Inputs) -> None:
        self.params = params
        self.inputs = inputs
        self.name = params.model_name
        self.code = UserCode(params.code or "", inputs)

    @abstractmethod
    def pin(self, *, with_weights: bool) -> str | None:
        """Name the exact version that the params mean now, so that all ranks and attempts get the same."""

    @abstractmethod
    def build(self, revision: str | None) -> nn.Module:
        """The architecture on torch's default device, without fetching weights."""

    @abstractmethod
    def example_inputs(self, module: nn.Module, batch_size: int, sequence_length: int) -> list[InputSpec]: ...

    @abstractmethod
    def load(self, need: Need) -> Loaded:
        """The model on the CPU, with the checkpoint's weights or else the published ones."""

    def require_images(self, task: Task) -> None:
        if task not in ("image-classification", "custom"):
            raise BadInput(f"{self.params.model} takes images, so it cannot do {task}")
