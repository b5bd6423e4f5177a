"""The CPU that one scheduler takes to watch 1,000 simulated ranks at the default settings, with PostgreSQL.

The scheduler is the real one, in this process, and each poll of a node is a real call to a Ray actor. The nodes and
their gangs are simulated. Every rank always advances, and prints a line every five seconds.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from contextlib import closing
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
from pydantic import SecretStr

from benchmarks.measuring import meets
from muster_service.boot import embedded_ray
from muster_service.policy.packing import Amount, Node
from muster_service.settings import Deployment, Settings
from muster_service.store import endings, records
from muster_service.store.database import Database
from muster_service.store.migrations import migrate
from muster_workers.base.messages import ActorLocation, Heartbeat, Prepared
from muster_workers.base.meter import Reading
from tests.support.servers import postgres_server
from tests.support.store import Store

RANKS, MEASURED_S, LINE_EVERY_S = 1000, 15, 5
LAYOUTS = [(125, 8), (125, 1000), (125, 1), (1000, 1)]
"""The number of nodes, and of ranks in each job."""


class SimulatedNodes:
    """One Ray actor that answers for many nodes. A rank's progress is the time, which shows how old it is."""

    def __init__(self):
        self.first_seen = {}

    def heartbeats(self, ranks):
        now, line = time.time(), b"epoch 3 step 14150 loss 0.2653 lr 0.0003\n"
        reading = Reading(done=int(now * 1000), total=10**16, unit="ms", is_for_all=True)
        due = {
            path: int((now - self.first_seen.setdefault(path, now)) / LINE_EVERY_S + hash(path) % 100 / 100)
            for path in ranks
        }
        return {
            path: Heartbeat(reading, (reading.done,), log=line * (due[path] - offset // len(line)))
            for path, (_, offset) in ranks.items()
        }


class Call(asyncio.Future):
    job_id = task_id = staticmethod(lambda: b"")


class Method:
    """A rank's method, which answers with `reply` at once, or never."""

    def __init__(self, reply=None):
        self._reply = reply

    def options(self, **_):
        return self

    def remote(self, *_):
        call = Call()
        if self._reply:
            call.set_result(self._reply)
        return call


def simulated_gang_type():
    from muster_service.gangs.gang import Gang, Member
    from muster_service.gangs.rank_assignment import assign_ranks

    class SimulatedGang(Gang):
        async def get_ready(self):
            self.reserved = True
            return True

        async def start(self):
            rank = SimpleNamespace(prepare=Method(Prepared(1, "")), run=Method())
            assigned = assign_ranks([ActorLocation(node, "127.0.0.1", 1, [], "/") for node in self.placement.nodes])
            self.members = [Member(rank, "", each) for each in sorted(assigned, key=lambda each: each.rank)]

    return SimulatedGang


def watch(url, folder, actors, node_count, gang_size):
    from muster_service.gangs import cluster
    from muster_service.gangs.node_actors import NodeActors
    from muster_service.scheduler import scheduler

    nodes = [Node(f"{number:056}", Amount.from_ray({"CPU": RANKS // node_count})) for number in range(node_count)]
    actor_of = dict(zip((node.id for node in nodes), cycle(actors)))

    async def nothing_left(_, node, job, logs):
        return [b""] * len(logs)

    with (
        closing(Database(url)) as database,
        mock.patch.multiple(cluster, nodes=lambda: nodes, available=lambda: {node.id: node.total for node in nodes}),
        mock.patch.multiple(NodeActors, on=lambda _, node: actor_of[node], clean_up=nothing_left),
        mock.patch.object(scheduler, "Gang", simulated_gang_type()),
    ):
        return asyncio.run(measure(database, url, folder, node_count, gang_size))


async def measure(database, url, folder, node_count, gang_size):
    """Return the scheduler's share of a core, the age of the progress that the database has, and a cancel's delay."""
    from muster_service.scheduler import scheduler

    migrate(database)
    store = Store(database)
    jobs = [store.add(gang_size) for _ in range(RANKS // gang_size)]
    settings = Settings(home=folder, database=url, log_level="error")
    running = scheduler.Scheduler(Deployment(settings, SecretStr("token"), "simulated", {}, None))
    while await database.read(records.count, ["running"]) < len(jobs):
        await asyncio.sleep(1)
    await asyncio.sleep(LINE_EVERY_S + node_count / 300)

    ages, started, before = [], time.monotonic(), sum(psutil.Process().cpu_times()[:2])
    for job in cycle(jobs):
        await asyncio.sleep(0.37)
        ages.append(time.time() - (await database.read(records.state_and_progress, job))[1].done / 1000)
        if time.monotonic() > started + MEASURED_S:
            break
    share = (sum(psutil.Process().cpu_times()[:2]) - before) / (time.monotonic() - started)
    assert {store.get(job).attempt for job in jobs[::20]} == {1}
    assert store.do(records.log_page, jobs[-1]).text.count("loss") >= gang_size * (MEASURED_S // LINE_EVERY_S)

    store.do(endings.cancel, jobs[0])
    started = time.monotonic()
    while len((await running.occupancy()).running) == len(jobs):
        await asyncio.sleep(0.02)
    return share, statistics.median(ages), time.monotonic() - started


def main():
    with tempfile.TemporaryDirectory() as folder, postgres_server() as postgres, embedded_ray.reaping_children():
        embedded_ray.isolate(Path(folder), dashboard=False)
        import ray

        ray.init("local", num_cpus=1, include_dashboard=False, dashboard_port=0, logging_level="error")
        actors = [ray.remote(num_cpus=0)(SimulatedNodes).remote() for _ in range(2)]
        print("Nodes  Jobs  Ranks each  Share of a core  Age of progress  A cancel")
        shares = {}
        for nodes, size in LAYOUTS:
            url = postgres.url(postgres.new_database())
            shares[nodes, size], age_s, cancel_s = watch(url, folder, actors, nodes, size)
            print(
                f"{nodes:5} {RANKS // size:5} {size:11} {shares[nodes, size]:16.0%} {age_s:14.1f} s {cancel_s:7.1f} s",
                flush=True,
            )
        ray.shutdown()
    per_rank_ms, per_job_ms = 1000 * shares[125, 1000] / RANKS, 1000 * (shares[125, 1] - shares[125, 1000]) / RANKS
    print(f"Each second: {per_rank_ms:.2f} ms a rank, with its part of its node's polls, and {per_job_ms:.2f} ms a job")
    return meets(f"the largest share of a core for {RANKS:,} ranks", max(shares.values()), most=0.7)


if __name__ == "__main__":
    sys.exit(not main())
