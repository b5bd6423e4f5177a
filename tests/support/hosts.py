"""Three hosts on this machine: network namespaces that are joined by veth pairs, and reach nothing else.

The head routes between the two workers. Each worker also has its own processes, host name and view of the folder.
"""

import ctypes
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.needs import missing, program
from tests.support.servers import minio_server, postgres_server
from tests.support.service import Service
from tests.support.waiting import until

HEAD = "10.77.0.1"

_RAY = [sys.executable, "-m", "ray.scripts.scripts", "start", "--object-store-memory=100000000"]
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _run(script):
    subprocess.run(["sh", "-ec", script], check=True)


@contextmanager
def _own_network():
    """Put this thread, and whatever it starts, into a new network namespace."""
    with Path("/proc/thread-self/ns/net").open() as original:
        if _libc.unshare(_CLONE_NEWNET):
            missing(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
        try:
            _run(f"{program('ip')} link set lo up; ip address add {HEAD}/32 dev lo")
            yield
        finally:
            assert _libc.setns(original.fileno(), _CLONE_NEWNET) == 0


@contextmanager
def frozen(*processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGCONT)


@contextmanager
def _undone(do, undo):
    _run(do)
    try:
        yield
    finally:
        _run(undo)


class Worker:
    """A host that runs a Ray node. All its processes end when its first does, and that ends with this one."""

    def __init__(self, number, folder, environment, flags):
        self.address, self._link = f"10.77.{number}.2", f"to-worker{number}"
        script = f"""
            echo; read
            hostname worker{number}
            mount -t tmpfs none {folder}; mount -t tmpfs none /dev/shm; mkdir {folder}/home {folder}/tmp
            ip link set lo up; ip link set eth0 up
            ip address add {self.address} peer {HEAD} dev eth0; ip route add 10.77.0.0/16 via {HEAD}
            while {shlex.join([*_RAY, f"--address={HEAD}:6379", f"--node-ip-address={self.address}", *flags])} >&2
                read
            do :; done
        """
        namespaces = ["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._process = subprocess.Popen(
            [program("unshare"), *namespaces, "bash", "-ec", script],
            env=environment,
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._process.stdout.readline()
        _run(f"ip link add {self._link} type veth peer name eth0 netns {self._process.pid}")
        _run(f"ip address add {HEAD} peer {self.address} dev {self._link}; ip link set {self._link} up")

    def start_ray(self):
        """Start a Ray node, as at first or after Ray has given the last one up."""
        os.write(self._process.stdin.fileno(), b"\n")

    def processes(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def cut_off(self):
        """Drop every packet to this host, while the block runs."""
        return self._dropping(f"to {self.address}")

    def cut_from(self, port):
        """Drop every packet from this port of the head to this host, while the block runs."""
        return self._dropping(f"to {self.address} ipproto tcp sport {port}")

    def close(self):
        self._process.kill()
        self._process.communicate()

    @staticmethod
    def _dropping(packets):
        return _undone(f"ip rule add {packets} blackhole", f"ip rule del {packets} blackhole")


class Hosts:
    """A service on the head, with PostgreSQL and MinIO, and two Ray nodes. Use it from the thread that made it."""

    def __init__(self, cpus=1, **settings):
        with ExitStack() as stack:
            stack.enter_context(_own_network())
            _run("echo 1 > /proc/sys/net/ipv4/ip_forward")
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="h", ignore_cleanup_errors=True)))
            """What is in here, no other host sees."""
            for name in ("home", "tmp"):
                (self.folder / name).mkdir()
            ray = {"RAY_AUTH_TOKEN": secrets.token_hex(), "RAY_TMPDIR": str(self.folder), "RES_OPTIONS": "attempts:0"}
            ray["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # With an inherited 0, every host would be 127.0.0.1.
            environment = os.environ | ray | {"HOME": f"{self.folder}/home", "TMPDIR": f"{self.folder}/tmp"}
            environment |= {"RAY_enable_metrics_collection": "0", "RAY_task_events_report_interval_ms": "0"}
            environment["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "60"
            del environment["GLOO_SOCKET_IFNAME"]
            head = ["--head", "--block", "--num-cpus=0", "--include-dashboard=false", f"--node-ip-address={HEAD}"]
            self._head = subprocess.Popen(
                [*_RAY, *head, "--include-log-monitor=false"],
                env=environment,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            stack.callback(self._kill_head)
            flags = [f"--num-cpus={cpus}", "--include-log-monitor=false"]
            self.workers = [Worker(number, self.folder, environment, flags) for number in (1, 2)]
            for worker in self.workers:
                stack.callback(worker.close)
            self.postgres, self.minio = map(stack.enter_context, (postgres_server(), minio_server(HEAD)))
            self.database = self.postgres.new_database()
            until(lambda: (self.folder / "ray/ray_current_cluster").exists())
            for worker in self.workers:
                worker.start_ray()
            flags = ["--ray-address", f"{HEAD}:6379", "--database", self.postgres.url(self.database)]
            flags += ["--store", f"s3://{self.minio.new_bucket()}"]
            settings |= ray | self.minio.environment | {"MUSTER_ALLOW_NETWORKS": f"{HEAD}/32"}
            self.service = Service(self.folder / "service", *flags, **settings).start()
            stack.callback(self.service.kill)
            until(lambda: self.service.client.cluster().total.cpus == 2 * cpus)
            self.close = stack.pop_all().close

    def head_processes(self):
        return psutil.Process(self._head.pid).children(recursive=True)

    def partition(self):
        """Drop every packet between the workers while the block runs. Both still reach the head."""
        return _undone("echo 0 > /proc/sys/net/ipv4/ip_forward", "echo 1 > /proc/sys/net/ipv4/ip_forward")

    def _kill_head(self):
        for process in [*self.head_processes(), self._head]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._head.wait()
