import pytest

from tests.support.kubernetes import api_server


@pytest.fixture(scope="module")
def kubernetes():
    with api_server() as server:
        yield server
