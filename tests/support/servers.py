"""S3 servers, PostgreSQL, and a proxy that can cut either off."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import boto3
import httpx
import psycopg

from tests.support.needs import program
from tests.support.ports import free_port
from tests.support.waiting import until


@contextmanager
def running(command, is_ready, stop=signal.SIGKILL, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as process:
        try:
            until(lambda: process.poll() is not None or is_ready())
            assert process.poll() is None, f"{command[0]} did not start"
            yield process
        finally:
            process.send_signal(stop)


@dataclass
class S3Server:
    port: int
    host: str = "127.0.0.1"

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": f"http://{self.host}:{self.port}",
            "AWS_ACCESS_KEY_ID": "muster-test",
            "AWS_SECRET_ACCESS_KEY": "muster-test-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def client(self):
        endpoint, key, secret, region = self.environment.values()
        return boto3.client("s3", region, endpoint_url=endpoint, aws_access_key_id=key, aws_secret_access_key=secret)

    def new_bucket(self):
        name = uuid.uuid4().hex
        self.client().create_bucket(Bucket=name)
        return name

    def is_ready(self):
        with suppress(Exception), socket.create_connection((self.host, self.port)):
            return self.client().list_buckets()


@contextmanager
def moto_server():
    server = S3Server(free_port())
    with running([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(server.port)], server.is_ready):
        yield server


class Minio(S3Server):
    def __init__(self, host, folder):
        super().__init__(free_port(), host)
        self._folder, self.running = folder, ExitStack()

    def start(self):
        _, key, secret, _ = self.environment.values()
        environment = os.environ | {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret, "MINIO_BROWSER": "off"}
        command = [program("minio"), "server", self._folder, "--address", f"{self.host}:{self.port}"]
        self.process = self.running.enter_context(running(command, self.is_ready, env=environment))
        return self

    @contextmanager
    def stopped(self):
        self.running.close()
        try:
            yield
        finally:
            self.start()


@contextmanager
def minio_server(host="127.0.0.1"):
    with tempfile.TemporaryDirectory() as folder, (server := Minio(host, folder)).running:
        yield server.start()


@dataclass
class Postgres:
    port: int

    def url(self, database="postgres"):
        return f"postgresql://muster@127.0.0.1:{self.port}/{database}"

    def new_database(self, name=None):
        name = name or f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return name

    @contextmanager
    def read_only(self, database):
        """Make the database refuse writes, and end its connections, as a failover to a standby does."""
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"ALTER DATABASE {database} SET default_transaction_read_only = on")
            connection.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [database])
            try:
                yield
            finally:  # The connections that were made meanwhile stay read-only.
                connection.execute(f"ALTER DATABASE {database} RESET default_transaction_read_only")

    def is_ready(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True


@contextmanager
def postgres_server():
    initdb, server = Path(program("initdb")).resolve(), Postgres(free_port())
    with tempfile.TemporaryDirectory() as folder:
        options = _as_ordinary_user(folder)
        make = [initdb, "-D", "data", "-U", "muster", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(make, check=True, stdout=subprocess.DEVNULL, **options)
        command = [initdb.with_name("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(server.port), "-k", folder]
        with running(command, server.is_ready, stop=signal.SIGQUIT, **options) as server.process:
            yield server


@contextmanager
def pgbouncer(postgres):
    """Yield a pooler in transaction mode, whose two connections to the server go to its clients in turn."""
    server = Postgres(free_port())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "users").write_text('"muster" ""\n')
        Path(folder, "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {server.port}\nunix_socket_dir =\nauth_type = trust\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )
        with running([program("pgbouncer"), "ini"], server.is_ready, **_as_ordinary_user(folder)):
            yield server


def _as_ordinary_user(folder):
    """Return the options that start a server in the folder. PostgreSQL and PgBouncer refuse to run as root."""
    if os.geteuid():
        return {"cwd": folder}
    shutil.chown(folder, "nobody")
    return {"cwd": folder, "user": "nobody"}


class Proxy:
    """A TCP proxy to a loopback port, whose connections a test can break."""

    def __init__(self, target_port):
        self.refused = 0
        self.cut_reply_after = None
        """If set, the next connection that carries more than this many bytes from the server is broken."""
        self._target = ("127.0.0.1", target_port)
        self._down = False
        self._sockets = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._break(self._listener, *self._sockets)
        self._listener.close()

    @contextmanager
    def outage(self):
        self._down = True
        self._break(*self._sockets)
        try:
            yield
        finally:
            self._down = False

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self._down:
                    self.refused += 1
                    near.close()
                    continue
                far = socket.create_connection(self._target)
                for each in (near, far):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets |= {near, far}
                for args in (near, far, False), (far, near, True):
                    threading.Thread(target=self._pump, args=args, daemon=True).start()

    def _pump(self, source, sink, is_reply):
        carried = 0
        with source, suppress(OSError):
            while data := source.recv(2**16):
                carried += len(data)
                if is_reply and carried > (self.cut_reply_after or carried):
                    self.cut_reply_after = None
                    break
                sink.sendall(data)
        self._break(sink)
        self._sockets.discard(source)

    @staticmethod
    def _break(*sockets):
        for each in sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


@contextmanager
def mlflow_server(folder, port):
    """Run an MLflow tracking server on SQLite, and yield a client of its REST API."""
    command = [program("mlflow"), "server", "--port", str(port), "--workers", "1", "--no-serve-artifacts"]
    command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db", "--default-artifact-root", f"{folder}/files"]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    environment = os.environ | quiet | {"MLFLOW_MODEL_CATALOG_URI": "", "PYTHONPATH": ""}

    def is_ready():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success

    with running(command, is_ready, env=environment, cwd=folder, start_new_session=True) as process:
        try:
            yield httpx.Client(base_url=f"http://127.0.0.1:{port}/api/2.0/mlflow/", timeout=60)
        finally:
            os.killpg(process.pid, signal.SIGKILL)  # The command starts the server as its child.
