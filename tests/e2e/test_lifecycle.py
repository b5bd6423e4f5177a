"""Starting, stopping and killing `muster serve`."""

import ipaddress
import os
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest

import muster
from muster_service.boot.preflight import reserved_port
from tests.support.jobs import ENDLESS, QUICK, HeldJob, running, waits_because
from tests.support.needs import missing, program
from tests.support.problems import problem
from tests.support.service import MUSTER, Service, is_alive
from tests.support.training import Training
from tests.support.waiting import until
from tests.support.webhooks import Receiver


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_the_apis_port_is_held_until_serve_listens_on_it():
    with reserved_port("127.0.0.1", 0) as port:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
        with socket.create_server(("127.0.0.1", port), reuse_port=True):
            socket.create_connection(("127.0.0.1", port)).close()


@pytest.fixture(scope="module")
def _traced(tmp_path_factory):
    folder, trace = tmp_path_factory.mktemp("traced"), tmp_path_factory.mktemp("trace") / "calls"
    # strace stops a thread at every call until it has made a traced one, and each new thread makes the last of these.
    calls = "trace=connect,bind,sendto,sendmmsg,set_robust_list"
    # With -D the service, not strace, is our child.
    strace = [program("strace"), "-D", "-f", "--seccomp-bpf", "-qq", "-s", "0", "-e", calls, "-o", str(trace)]
    settings = {"MUSTER_DASHBOARD": "", "MUSTER_HEARTBEAT_S": "7", "MUSTER_LEASE_S": "70", "MUSTER_WARM_IDLE_S": "9"}
    mount = ["mount", "-t", "tmpfs", "-o", "size=24m", "muster-test", folder]
    is_mounted = not subprocess.run(mount, check=False).returncode
    try:
        with Service(folder, "--cpus", 2, wrapper=strace, **settings) as service:
            service.trace, service.has_a_small_disk = trace, is_mounted
            yield service
    finally:
        if is_mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def traced(_traced):
    """A service under strace, which records every address that it uses.

    It has Ray's dashboard, a slow heartbeat and a short idle limit. If we may mount a small disk, its home is on one.
    """
    return _traced.restart_if_stopped()


def test_a_full_disk_fails_the_job_and_leaves_the_service_up(traced, site):
    if not traced.has_a_small_disk:
        missing("only root can mount a small disk")
    url = site.add("file.bin", os.urandom(2**19))
    job = traced.client.download(urls=[url] * 60, shard_size=1, workers=1)
    with pytest.raises(muster.JobFailed, match=r"\(storage\).*the disk is full"):
        job.wait(120)
    assert "the disk is full" in problem(traced.http.post("/v1/uploads?name=x", content=bytes(2**21)), 507)
    job.delete()
    assert traced.client.download(urls=[url], workers=1).wait().result.succeeded == 1


def test_a_slow_heartbeat_does_not_make_a_busy_rank_look_stalled(traced):
    warm = traced.client.netcheck(**QUICK, workers=1).wait(120).info.gang
    until(lambda: traced.client.cluster().used.cpus == 0)
    job = traced.client.netcheck(**ENDLESS, workers=1, stall_timeout_s=3, timeout_s=5)
    with pytest.raises(muster.JobFailed, match=r"\(timeout\)"):
        job.wait(120)
    assert job.info.gang == warm  # a new gang might not have started before the deadline


def test_an_idle_gang_is_let_go(traced):
    traced.client.netcheck(**QUICK, workers=1).wait()
    until(lambda: traced.client.cluster().warm_gangs)
    until(lambda: not traced.client.cluster().warm_gangs)


@pytest.mark.stage(1)
def test_an_embedded_service_stays_on_loopback_and_leaves_nothing_behind(traced):
    service = traced
    dashboard = re.search(r"Dashboard +(\S+)", service.output.read_text())[1]
    assert "Ray Dashboard" in httpx.get(dashboard).text
    assert httpx.get(f"{dashboard}/api/jobs/").status_code == 401
    assert service.url in service.output.read_text()

    job = service.client.download(urls=["not a url"], max_failure_rate=1, workers=2).wait()
    assert job.info.dashboard_url.startswith(f"{dashboard}/#/jobs/")
    until(lambda: re.search(rf"^\S+ \S+ INFO \[job_id={job.id} .*\] Succeeded$", service.output.read_text(), re.M))
    running(service.client.netcheck(**ENDLESS, workers=2))
    processes, listening = service.processes(), []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            listening += [each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"]
    assert len(listening) > 10
    assert all(map(is_loopback, listening))

    os.kill(processes[0].threads()[1].id, signal.SIGINT)  # The kernel may give Ctrl-C to any thread.
    assert service.process.wait(90) == 0
    assert not any(map(is_alive, processes))
    assert service.home.url() is None
    assert "Unit 0 done" not in service.output.read_text()
    addresses = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', service.trace.read_text())
    assert len(addresses) > 50
    assert {address for address in addresses if not is_loopback(address)} == set()


def test_jobs_and_logs_survive_a_drain_and_a_kill_of_everything(service, client, site, tmp_path):
    earlier, whole = [job.id for job in client.jobs(limit=None)], {"workers": 1, "cpus_per_worker": 4}
    ended = client.download(urls=["not a url"], max_failure_rate=1, **whole).wait()
    receiver = Receiver(site, 503)
    announced = client.netcheck(workers=999, notify=receiver.notify).cancel()
    until(lambda: announced.refresh().info.notification.tries)
    held = HeldJob(client, tmp_path, workers=1, cpus_per_worker=3, max_attempts=2)
    held.wait_until_held()
    training = Training(client, tmp_path)
    queued = client.netcheck(**QUICK, **whole)
    waits_because(queued, "waiting for running jobs")
    sweep = client.sweep({"kind": "netcheck", "params": QUICK}, {"params.warmup": [0, 1]}, **whole)
    swept = until(lambda: client.jobs(parent=sweep))

    threads = ThreadPoolExecutor()  # these two outlast both restarts
    patient = muster.Client(service.url, service.token, retry_s=200)
    followed = threads.submit(lambda: list(patient.job(held.job.id).follow_logs()))
    watched = threads.submit(lambda: [each.attempt for each in patient.job(held.job.id).events()])

    assert service.stop(signal.SIGTERM) == 0  # costs no attempt, so one is left for the kill
    training.assert_nothing_is_left()
    service.start()
    assert "resumed at 3 in its grace" in training.job.wait(120).logs()
    until(lambda: "Unit 2 reused" in held.job.logs())
    service.kill()
    held.release()
    receiver.statuses, calls = [200], len(receiver.calls)
    service.start()

    assert [job.id for job in service.client.jobs(limit=None)] == [
        *(job.id for job in swept),
        sweep.id,
        queued.id,
        training.job.id,
        held.job.id,
        announced.id,
        ended.id,
        *earlier,
    ]
    held.assert_finished_once()
    assert (held.job.attempt, queued.wait().attempt) == (3, 1)
    assert (followed.result(60), watched.result(60)[-1]) == (held.job.logs().splitlines(), 3)
    assert [row.job for row in sweep.wait(120).result.rows] == [job.id for job in swept[::-1]]
    until(lambda: announced.refresh().info.notification.state == "delivered", timeout=200)
    assert [event["data"]["id"] for event in receiver.events[calls:]] == [announced.id]
    assert "Unit 0 done" in ended.logs()
    assert ended.read_artifact("logs.txt").decode() == ended.logs()
    for words in ("Unit 0 done", "attempt 1 ended. The service is stopping", "attempt 2 ended. Lost the scheduler"):
        assert words in held.job.logs()


@pytest.mark.parametrize(
    ("flags", "environment", "words"),
    [
        (["--home", "{home}"], {}, "already runs from"),
        (["--port", "{port}"], {}, "Address already in use"),
        (["--store", "gs://bucket"], {}, "--store: must be a folder or s3://"),
        (["--store", "/dev/null/store"], {}, "Cannot write /dev/null/store"),
        (["--database", "mysql://127.0.0.1/x"], {}, "postgresql://"),
        (["--database", "postgresql://me:hunter2@127.0.0.1:1/x"], {}, "The database is unavailable"),
        ([], {"MUSTER_ALLOW_NETWORKS": "10.0.0.0/8, intranet"}, "MUSTER_ALLOW_NETWORKS"),
        ([], {"MUSTER_ALLOW_PATHS": "/data, relative"}, "MUSTER_ALLOW_PATHS"),
        ([], {"MUSTER_HEARTBEAT_S": "8"}, "MUSTER_LEASE_S must be at least four times"),
    ],
)
def test_a_mistake_at_start_up_is_named(service, tmp_path, flags, environment, words):
    flags = [flag.format(home=service.home.path, port=httpx.URL(service.url).port) for flag in flags]
    environment = os.environ | {"MUSTER_HOME": str(tmp_path), "MUSTER_PORT": "0"} | environment
    ran = subprocess.run([*MUSTER, "serve", *flags], env=environment, capture_output=True, text=True, timeout=60)
    assert ran.returncode == 2
    assert words in ran.stderr
    assert not re.search("Traceback|hunter2", ran.stderr)
    assert service.home.url() == service.url
