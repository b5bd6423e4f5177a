"""Ten owners with 20,000 mixed jobs on 1,000 GPUs, simulated with the real policy, and with the released order.

The released order is the same policy with one queue for all owners, no preemption and no elastic jobs. Every job
but the urgent ones is queued at the start, each owner's in a row, as when teams submit their sweeps.
"""

import argparse
import math
import random
import statistics
import sys
from collections import Counter

from benchmarks.measuring import meets
from muster.wire.access import Caps
from muster_service.policy.admission import Policy
from muster_service.store.queue import Queued
from tests.support.policy import node, shape
from tests.support.simulation import Job, Simulation, as_released

NODES, GPUS_EACH, JOBS = 125, 8, 20_000
WEIGHTS = dict(zip("abcdefghij", (1, 1, 1, 1, 2, 2, 2, 3, 3, 4), strict=True))
TICK_S, BACKFILL_S, PREEMPT_AFTER_S, GRACE_S, RESTART_S, UNIT_S = 5, 15, 30, 10, 10, 5
URGENT_EVERY_S = 200
# Each has how often it comes, and its workers, their GPUs and its `min_workers`.
SHAPES = [(50, 1, 1, None), (15, 2, 1, None), (10, 4, 1, None), (10, 8, 1, None), (8, 8, 1, 1), (3, 16, 1, 4)]
SHAPES += [(2, 32, 1, None), (1, 2, 4, None), (1, 1, 8, None)]
URGENT_SHAPES = [(1, 32, 1, None), (1, 1, 8, None), (1, 2, 8, None)]  # Smaller ones mostly find room that is free.


def a_job(rng, number, owner, priority=0):
    shapes, median_s = (URGENT_SHAPES, 60) if priority else (SHAPES, 240)
    [(_, workers, gpus, fewest)] = rng.choices(shapes, [each[0] for each in shapes])
    is_program = rng.random() < 0.3  # Half of these save checkpoints, and are preemptible.
    wanted = shape(workers, 8 * gpus, gpus, min_workers=fewest)
    queued = Queued(
        str(number), wanted, owner, priority=priority, seq=number, preemptible=not is_program or rng.random() < 0.5
    )
    return Job(queued, workers * rng.lognormvariate(math.log(median_s), 0.8), GRACE_S * is_program)


def simulate(seed, count, as_seen):
    rng, nodes = random.Random(seed), [node(f"{number:03}", 96, GPUS_EACH) for number in range(NODES)]
    caps = [Caps(owner=owner, weight=weight, max_priority=10) for owner, weight in WEIGHTS.items()]
    cluster = Simulation(Policy(BACKFILL_S, (), PREEMPT_AFTER_S), nodes, caps, RESTART_S, UNIT_S, as_seen)
    owners = sorted(rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count))
    jobs = [cluster.submit(a_job(rng, number, owner)) for number, owner in enumerate(owners)]
    urgent, may_preempt_at, in_use, held, preempting = [], {}, [], Counter(), set()

    def note_victims(decision, queue, _):
        """Note when an urgent job first finds that it need no longer wait for its victims to come of age."""
        for job in (each for each in queue if each.priority):
            if not decision.reasons.get(job.id, "").startswith("waiting to preempt"):
                may_preempt_at.setdefault(job.id, cluster.now)
            if job.id in cluster.policy.promises:
                preempting.add(job.id)

    while cluster.running or any(cluster.subqueues.values()):
        backlogged = Counter()
        for (owner, _), own in cluster.subqueues.items():
            backlogged[owner] += len(own)
        has_backlog = backlogged.total() > 100
        if has_backlog and cluster.now % URGENT_EVERY_S == TICK_S:
            urgent.append(cluster.submit(a_job(rng, count + len(urgent), rng.choice(list(WEIGHTS)), priority=10)))
        cluster.schedule(note_victims)
        gpus = Counter()
        for job in cluster.running.values():
            gpus[job.queued.owner] += job.placement.total.gpus
        assert min(each.gpus for each in cluster.free().values()) >= 0
        in_use += [gpus.total() / (NODES * GPUS_EACH)] * has_backlog
        if all(backlogged[owner] > 10 for owner in WEIGHTS):
            held += gpus
        cluster.advance(TICK_S)
    due = {owner: weight / sum(WEIGHTS.values()) for owner, weight in WEIGHTS.items()}
    return {
        "share of GPUs in use under a backlog": statistics.mean(in_use),
        "an owner's greatest distance from its weight": max(
            abs(held[each] / held.total() / due[each] - 1) for each in due
        ),
        "longest wait of an urgent job, once it may preempt, in s": max(
            job.starts[0][0] - may_preempt_at[job.queued.id] for job in urgent
        ),
        "median wait of an urgent job, in s": statistics.median(job.starts[0][0] - job.submitted_at for job in urgent),
        "longest wait of an urgent job, in s": max(job.starts[0][0] - job.submitted_at for job in urgent),
        "longest wait of an owner for its first start, in s": max(
            min(job.starts[0][0] for job in jobs if job.queued.owner == owner) for owner in WEIGHTS
        ),
        "urgent jobs": len(urgent),
        "urgent jobs that stopped others": len(preempting),
        "restarts": sum(len(job.starts) - 1 for job in jobs),
        "most restarts of one job": max(len(job.starts) - 1 for job in jobs),
        "hours until all have ended": cluster.now / 3600,
    }


def main(seed, count):
    ours, released = (simulate(seed, count, as_seen) for as_seen in (lambda job: job, as_released))
    print(f"{'':60}{'now':>10}{'released':>10}")
    for name, figure in ours.items():
        print(f"{name:60}{figure:10.4g}{released[name]:10.4g}")
    bounds = [{"least": 0.9}, {"most": 0.1}, {"most": GRACE_S}]
    return all([meets(*each, **bound) for each, bound in zip(ours.items(), bounds, strict=False)])  # noqa: C419 (each prints)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=JOBS)
    arguments = parser.parse_args()
    sys.exit(not main(arguments.seed, arguments.jobs))
