"""What a source of models implements."""

from abc import ABC, abstractmethod

from torch import nn

from muster.wire.analyze import InputSpec
from muster.wire.evaluate import Task
from muster.wire.models import ModelParams
from muster_workers.data.inputs import Inputs
from muster_workers.failures import BadInput, JobFailure
from muster_workers.models.classifier import Classifier
from muster_workers.models.weights import Checkpoint


class ModelSource(ABC):
    failure: type[JobFailure] = BadInput
    """Whose fault it is when the model raises."""

    def __init__(self, params: ModelParams, inputs: Inputs) -> None:
        self.params = params
        self.inputs = inputs
        self.name = params.model_name

    @abstractmethod
    def pin(self, *, with_weights: bool) -> str | None:
        """Name the exact version that the params mean now, so that all ranks and attempts get the same."""

    @abstractmethod
    def build(self, revision: str | None) -> nn.Module:
        """The architecture on torch's default device, without fetching weights."""

    @abstractmethod
    def example_inputs(self, module: nn.Module, batch_size: int, sequence_length: int) -> list[InputSpec]: ...

    @abstractmethod
    def classifier(self, task: Task, revision: str | None, checkpoint: Checkpoint | None) -> Classifier:
        """The model on the CPU, with the checkpoint's weights or else the published ones."""

    def require_images(self, task: Task) -> None:
        if task != "image-classification":
            raise BadInput(f"{self.params.model} takes images, so it cannot do {task}")
