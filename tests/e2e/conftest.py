import os
from contextlib import ExitStack, closing

import pytest

from tests.support.needs import find_program
from tests.support.servers import Postgres, Proxy
from tests.support.service import Service


@pytest.fixture(scope="session")
def _embedded(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("embedded"), "--cpus", 4, MUSTER_OVERTAKE_S="3") as service:
        yield service


@pytest.fixture
def service(_embedded):
    """The embedded default, SQLite and a folder, with four CPUs and no job running."""
    yield _embedded
    _embedded.cancel_all()


@pytest.fixture
def client(service):
    return service.client


@pytest.fixture(scope="module")
def s3_service(request, tmp_path_factory):
    """On MinIO and PostgreSQL. Outside CI, moto and SQLite stand in for whichever is not installed."""
    in_ci = os.environ.get("CI") == "true"
    s3 = request.getfixturevalue("minio" if in_ci or find_program("minio") else "moto")
    flags = ["--cpus", 3, "--store", f"s3://{s3.new_bucket()}/muster"]
    with ExitStack() as stack:
        proxy = None
        if in_ci or find_program("initdb"):
            postgres = request.getfixturevalue("postgres")
            proxy = stack.enter_context(closing(Proxy(postgres.port)))
            flags += ["--database", Postgres(proxy.port).url(postgres.new_database())]
        service = stack.enter_context(Service(tmp_path_factory.mktemp("s3"), *flags, **s3.environment))
        service.s3, service.database_proxy = s3, proxy
        yield service
