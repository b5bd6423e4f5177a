import pytest
import torch
from safetensors.torch import save_file
from torchvision.transforms.functional import to_tensor

from tests.support.images import opened, plain_loop
from tests.support.jobs import MODELS
from tests.support.models import nets


@pytest.fixture
def cnn(tmp_path):
    """Params for a small CNN with saved weights, and what it predicts for IMAGES."""
    torch.manual_seed(1)
    model = nets.cnn().eval()
    save_file(model.state_dict(), tmp_path / "weights")
    params = {"model": "python:nets:cnn", "code": str(MODELS / "nets.py"), "weights": str(tmp_path / "weights")}
    tensors = [to_tensor(image)[None] for image in opened()]
    return params | {"task": "image-classification", "batch_size": 2}, plain_loop(model, tensors), model
