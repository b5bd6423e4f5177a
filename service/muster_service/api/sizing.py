"""Fills in the resources that a request leaves out."""

from collections.abc import Sequence

from muster.wire.base import Params
from muster.wire.jobs import Resources
from muster.wire.requests import ResourceRequest
from muster_workers.gang.packing import Node, most_workers

# Enough to be quick, and not so many that one job takes a large cluster.
_MOST_CPU_WORKERS = 4
_MOST_GPU_WORKERS = 8


def choose_resources(params: Params, asked: ResourceRequest | None, nodes: Sequence[Node]) -> Resources:
    asked = asked or ResourceRequest()
    gpus = asked.gpus_per_worker
    if gpus is None:
        gpus = int(bool(asked.accelerator_type or (params.wants_gpu and any(node.total.gpus for node in nodes))))
    # One CPU whatever the cluster, since the number of threads can move a result's last bits.
    shape = Resources(
        workers=asked.workers or 1,
        cpus_per_worker=asked.cpus_per_worker or 1,
        gpus_per_worker=gpus,
        memory_gb_per_worker=asked.memory_gb_per_worker,
        accelerator_type=asked.accelerator_type,
    )
    if asked.workers or not params.spreads:
        return shape
    workers = min(most_workers(shape, nodes), _MOST_GPU_WORKERS if gpus else _MOST_CPU_WORKERS)
    return shape.model_copy(update={"workers": max(workers, 1)})
