"""Two costs that grow with a cluster or a download, measured at sizes that no test reaches."""

import statistics
import sys
import tempfile
from contextlib import closing

from benchmarks.measuring import meets, timed
from muster.wire.jobs import Progress, Resources
from muster_service.policy.admission import Policy
from muster_service.policy.packing import Amount, Node, Placement
from muster_service.policy.running import Running
from muster_service.store import attempts, deletions
from muster_service.store.database import Database
from muster_service.store.migrations import migrate
from muster_service.store.queue import Queued
from muster_workers.base.messages import Outcome
from muster_workers.storage import Stored
from muster_workers.storage.artifact_lists import ARTIFACTS_IN_A_LIST
from tests.support.servers import postgres_server
from tests.support.store import Store

NODES, GPUS_EACH, WAITING, ARTIFACTS = 125, 8, 1600, 3_000_000


def shape(workers):
    return Resources(workers=workers, cpus_per_worker=8, gpus_per_worker=1)


def deciding():
    """Time one policy decision on a full cluster of one-GPU jobs, with 32 queued for each of 10 owners and 5 shapes."""
    nodes = [Node(str(number), Amount.from_ray({"CPU": 96, "GPU": GPUS_EACH})) for number in range(NODES)]
    running = [
        Running(Queued(f"{node.id}.{gpu}", shape(1), str(gpu), preemptible=True), Placement(shape(1), (node.id,)), 0)
        for node in nodes
        for gpu in range(GPUS_EACH)
    ]
    queue = [Queued(str(number), shape(4 ** (number % 5)), str(number // 160)) for number in range(WAITING)]
    return statistics.median(timed(Policy(15).decide, queue, nodes, running, {}, {}, 0) for _ in range(9))


def publishing(url):
    with closing(Database(url)) as database:
        migrate(database)
        store = Store(database)
        fence, seconds = store.claim(job := store.add()), []
        stored = Stored(key="k" * 50, size=1, sha256="0" * 64)
        for first in range(0, ARTIFACTS, ARTIFACTS_IN_A_LIST):
            listed = {f"{number:07}.tar": stored for number in range(first, first + ARTIFACTS_IN_A_LIST)}
            seconds.append(timed(store.do, attempts.add_artifacts, fence, listed))
        seconds.append(timed(store.do, attempts.publish, fence, Outcome({}), Progress()))
        deleting_s = timed(store.do, deletions.delete, job)
    return f"{sum(seconds):.0f} s to publish, {max(seconds):.2f} s at most at once; {deleting_s:.1f} s to delete"


def main():
    with tempfile.TemporaryDirectory() as folder, postgres_server() as postgres:
        urls = {"SQLite": f"sqlite:///{folder}/muster.db", "PostgreSQL": postgres.url(postgres.new_database())}
        for name, url in urls.items():
            print(f"{ARTIFACTS:,} artifacts on {name}: {publishing(url)}", flush=True)
    return meets(f"seconds to decide on {WAITING:,} jobs for {NODES * GPUS_EACH:,} GPUs", deciding(), most=0.25)


if __name__ == "__main__":
    sys.exit(not main())
