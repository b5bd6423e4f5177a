"""Submit-to-result for one all-reduce on two ranks: Muster beside torchrun and the Ray Jobs API. And a cancel."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from tests.support.jobs import ENDLESS, QUICK, running
from tests.support.ray_cluster import RayCluster
from tests.support.servers import free_port
from tests.support.service import Service, is_alive
from tests.support.waiting import until

PEERS = Path(__file__).with_name("peers")
TARGET = 40
CANCEL_TARGET_S = 2


def timed(action, runs):
    seconds = []
    for _ in range(runs):
        started = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - started)
    return seconds


def torchrun():
    meeting = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *meeting]
    subprocess.run([*command, PEERS / "all_reduce_torchrun.py"], check=True, capture_output=True)


def ray_job(api):
    entrypoint = f"{sys.executable} {PEERS / 'all_reduce_ray_job.py'}"
    job_id = api.post("", json={"entrypoint": entrypoint}).raise_for_status().json()["submission_id"]
    until(lambda: api.get(job_id).json()["status"] not in ("PENDING", "RUNNING"), pause=0.1)
    assert api.get(job_id).json()["status"] == "SUCCEEDED", api.get(f"{job_id}/logs").text


def muster_job(client):
    assert client.netcheck(**QUICK, workers=2).wait().result.correct


def seconds_to_cancel(client):
    """From the request until no rank's process is left."""
    job = running(client.netcheck(**ENDLESS, workers=2))
    pids = [rank.pid for rank in job.ranks]
    return timed(lambda: (job.cancel(), until(lambda: not any(map(is_alive, pids)), pause=0.01)), 1)[0]


def main():
    with (
        RayCluster(dashboard=True) as cluster,
        tempfile.TemporaryDirectory() as folder,
        Service(folder, "--cpus", 2) as service,
    ):
        cluster.add_node(num_cpus=2)
        token = {"Authorization": f"Bearer {cluster.environment['RAY_AUTH_TOKEN']}"}
        api = httpx.Client(base_url=f"{cluster.dashboard_url}/api/jobs/", headers=token, timeout=60)
        torchrun()  # first runs fill the page cache, and are not counted
        ray_job(api)
        cold, warm = timed(lambda: muster_job(service.client), 1), []
        peers = {"torchrun": [], "Ray Jobs API": []}
        for _ in range(7):  # in turns, so that a busy minute on the machine hits all three
            peers["Ray Jobs API"] += timed(lambda: ray_job(api), 1)
            peers["torchrun"] += timed(torchrun, 1)
            warm += timed(lambda: muster_job(service.client), 30)
        cancels = [seconds_to_cancel(service.client) for _ in range(5)]
    print(f"{'':14}{'runs':>5}{'median':>10}{'slowest':>10}{'x warm':>8}")
    for name, seconds in (peers | {"Muster, cold": cold, "Muster, warm": warm}).items():
        median = statistics.median(seconds)
        print(f"{name:14}{len(seconds):5}{median:9.3f}s{max(seconds):9.3f}s{median / statistics.median(warm):8.0f}")
    ratio = min(map(statistics.median, peers.values())) / statistics.median(warm)
    print(f"A warm job is {ratio:.0f} times as fast as the faster peer; the target is {TARGET}.")
    print(f"The slowest of {len(cancels)} cancels took {max(cancels):.2f} s; the target is {CANCEL_TARGET_S} s.")
    return ratio >= TARGET and max(cancels) <= CANCEL_TARGET_S


if __name__ == "__main__":
    sys.exit(not main())
