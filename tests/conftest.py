import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import ordering  # importing the package also switches off every call to the outside
from tests.support.every_python import sitecustomize  # importing it applies it to this process too
from tests.support.python_path import python_path_with

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# These only make Pythons start sooner. They are not in `tests.support`, which the benchmarks import too.
os.environ |= python_path_with(Path(sitecustomize.__file__).parent)
os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"  # It would read the entry points of every installed package.


def pytest_configure(config):
    for marker in (
        "stage(number): runs after its module's tests of lower stages, so that their fixture is not started twice",
        "model_libraries: runs beside the other such tests, so that warm gangs import those libraries once",
    ):
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Give each test its xdist group, and after any shuffle bring the tests that share a fixture together."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(ordering.group_of(item)))
    yield
    items[:] = ordering.regrouped(items) if ordering.is_shuffled(config) else ordering.fastest(items)


def pytest_collection_finish():
    gc.freeze()  # With torch and transformers loaded, each full collection would take a second.


@pytest.fixture(autouse=True)
def _same_torch_state():
    """Start every test with one thread, one seed and no process group, whatever ran before it."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        torch.manual_seed(7919)  # not a seed that Muster uses, or a model that it builds could equal a test's by chance
    yield
    if ranks := sys.modules.get("tests.support.ranks"):
        ranks.leave_group()


# Fixtures import what they need, so that the GPU tests run where only torch is installed.


@pytest.fixture(scope="session")
def moto():
    from tests.support.servers import moto_server

    with moto_server() as server:
        yield server


@pytest.fixture(scope="session")
def minio():
    from tests.support.servers import minio_server

    with minio_server() as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    from tests.support.servers import postgres_server

    with postgres_server() as server:
        yield server


@pytest.fixture
def site():
    from tests.support.site import Site

    with Site() as server:
        yield server


@pytest.fixture
def endpoint():
    from tests.support.endpoint import MockEndpoint

    with MockEndpoint() as server:
        yield server


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    from tests.support.ranks import Ranks

    gang = Ranks(tmp_path_factory.mktemp("store"))
    yield gang
    gang.close()


@pytest.fixture
def cnn(tmp_path):
    """Return the params of a small CNN with saved weights, its predictions for IMAGES, and the model."""
    import torch
    from safetensors.torch import save_file
    from torchvision.transforms.functional import to_tensor

    from tests.support.images import opened, plain_loop
    from tests.support.jobs import MODELS
    from tests.support.models import nets

    torch.manual_seed(1)
    model = nets.cnn().eval()
    save_file(model.state_dict(), tmp_path / "weights")
    params = {"model": "python:nets:cnn", "code": str(MODELS / "nets.py"), "weights": str(tmp_path / "weights")}
    tensors = [to_tensor(image)[None] for image in opened()]
    return params | {"task": "image-classification", "batch_size": 2}, plain_loop(model, tensors), model
