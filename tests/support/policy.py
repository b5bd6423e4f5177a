"""Short ways to describe a cluster and its queue to the policy."""

from dataclasses import replace

from muster.wire.jobs import Resources
from muster_service.policy.admission import Policy
from muster_service.policy.packing import Amount, Node, Placement
from muster_service.policy.running import Running
from muster_service.store.queue import Queued


def node(name, cpus, gpus=0, memory_gb=0, accelerator=None, external_cpus=0):
    total = Amount.from_ray({"CPU": cpus, "GPU": gpus, "memory": memory_gb * 1e9})
    return Node(name, total, tuple((accelerator or "").split()), external=Amount.from_ray({"CPU": external_cpus}))


def shape(workers, cpus=1, gpus=0, **more):
    return Resources(workers=workers, cpus_per_worker=cpus, gpus_per_worker=gpus, **more)


def on(name, *args, **kwargs):
    return Placement(shape(*args, **kwargs), (name,) * args[0])


def queued(name, wanted, **fields):
    """A job named like "b: name" belongs to b, and any other to a."""
    return Queued(name, wanted, name.rpartition(":")[0] or "a", **fields)


def decide(queue, nodes, running=(), warm=None, policy=None, now=0, allowances=None):
    """`queue` gives each name a shape, or a whole job. `running` has whole jobs, or the placements of plain ones."""
    jobs = [
        replace(wanted if isinstance(wanted, Queued) else queued(name, wanted), seq=seq)
        for seq, (name, wanted) in enumerate(queue.items())
    ]
    running = [
        each if isinstance(each, Running) else Running(queued(f"others: {number}", each.shape), each, 0)
        for number, each in enumerate(running)
    ]
    return (policy or Policy(10)).decide(jobs, nodes, running, warm or {}, allowances or {}, now)
