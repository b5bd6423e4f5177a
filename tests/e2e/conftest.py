import os
import shutil
from contextlib import ExitStack, closing

import pytest
from typer.testing import CliRunner

from muster.cli import app
from tests.released import V1
from tests.support.browser import chromium
from tests.support.installs import ROOT, installed_in
from tests.support.needs import find_program
from tests.support.ports import free_port
from tests.support.python_path import python_path_with
from tests.support.servers import Postgres, Proxy
from tests.support.service import Service


@pytest.fixture(scope="package")
def plugin_path(tmp_path_factory):
    """A folder for PYTHONPATH, in which pip has installed the example plug-in."""
    return installed_in(tmp_path_factory.mktemp("plugin"), ROOT / "examples/minimal_pairs")


@pytest.fixture(scope="package")
def _embedded(tmp_path_factory, plugin_path):
    folder = tmp_path_factory.mktemp("embedded")
    shutil.copytree(V1 / "home", folder / "home")
    settings = {
        "MUSTER_OVERTAKE_S": "3",
        "MUSTER_PREEMPT_AFTER_S": "1",
        "MUSTER_ALLOW_PATHS": f"{folder},/teams/{{owner}}",
        "MY_API_KEY": "the-services-own",
        **python_path_with(plugin_path),
    }
    with Service(folder, "--cpus", 4, **settings) as service:
        service.allowed = folder  # which holds the service's home too
        yield service


@pytest.fixture
def service(_embedded):
    """The embedded default, SQLite and a folder, with four CPUs and no job running."""
    yield _embedded.restart_if_stopped()
    _embedded.cancel_all()


@pytest.fixture
def client(service):
    return service.client


@pytest.fixture
def page(service):
    """A browser's page that a link has signed in. It must ask for nothing elsewhere, and show no alert."""
    with chromium() as browser:
        page, asked, trouble = browser.new_context().new_page(), [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", trouble.append)
        page.on("console", lambda message: "inline style" in message.text and trouble.append(message))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else trouble.append(dialog))
        page.goto(service.client.sign_in_link())
        assert page.url == f"{service.url}/"
        yield page
        assert ([url for url in asked if not url.startswith((service.url, "data:"))], trouble) == ([], [])


@pytest.fixture
def command(service):
    """A function that runs a `muster` command in this process, to save starting Python, and checks its exit status."""

    def run(*arguments, token=service.token, status=0):
        variables = {"MUSTER_URL": service.url, "MUSTER_TOKEN": token}
        ran = CliRunner().invoke(app, list(map(str, arguments)), env=variables, catch_exceptions=False)
        assert ran.exit_code == status, ran.output
        return ran

    return run


@pytest.fixture(scope="package")
def _on_s3(request, tmp_path_factory):
    in_ci = os.environ.get("CI") == "true"
    s3 = request.getfixturevalue("minio" if in_ci or find_program("minio") else "moto")
    bucket = s3.new_bucket()
    flags = ["--cpus", 3, "--store", f"s3://{bucket}/muster"]
    settings = {"MUSTER_ALLOW_PATHS": f"s3://{bucket}", "MUSTER_PUBLIC_STORE_URL": f"http://localhost:{s3.port}"}
    mlflow_port = free_port()  # Nothing listens there but in one test, so all others run in an outage of MLflow.
    settings["MUSTER_MLFLOW_URI"] = f"http://127.0.0.1:{mlflow_port}"
    with ExitStack() as stack:
        proxy = None
        if in_ci or find_program("initdb"):
            postgres = request.getfixturevalue("postgres")
            proxy = stack.enter_context(closing(Proxy(postgres.port)))
            flags += ["--database", Postgres(proxy.port).url(postgres.new_database())]
        service = stack.enter_context(Service(tmp_path_factory.mktemp("s3"), *flags, **s3.environment, **settings))
        service.s3, service.bucket, service.database_proxy, service.mlflow_port = s3, bucket, proxy, mlflow_port
        yield service


@pytest.fixture
def s3_service(_on_s3):
    """A service on MinIO and PostgreSQL. Outside CI, moto and SQLite stand in for whichever is not installed."""
    yield _on_s3
    _on_s3.cancel_all()


@pytest.fixture(params=["service", "s3_service"])
def either(request):
    return request.getfixturevalue(request.param)
