"""Chooses the shape of a job's gang, by filling in the resources that its request leaves out."""

from collections.abc import Sequence

from muster.wire.access import Caps
from muster.wire.base import Params
from muster.wire.jobs import NO_GANG, Resources
from muster.wire.kinds import CONTROLLED_KINDS
from muster.wire.requests import JobRequest, ResourceRequest, refusal
from muster_service.policy.packing import Node, most_workers
from muster_service.store.caps import Allowance

# These defaults make a job quick, without letting it take all of a large cluster.
_MOST_CPU_WORKERS = 4
_MOST_GPU_WORKERS = 8
_MOST_DECODING_CPUS = 8


def choose_resources(request: JobRequest[Params], nodes: Sequence[Node], caps: Caps) -> Resources:
    if request.kind in CONTROLLED_KINDS:
        return NO_GANG
    params, asked = request.params, request.resources or ResourceRequest()
    if fixed := params.fixed_workers():
        if asked.workers not in (None, fixed):
            raise refusal("resources.workers", f"is {asked.workers}, but the job's `roles` have {fixed} ranks")
        if asked.min_workers not in (None, fixed):
            raise refusal("resources.min_workers", f"the job's `roles` need all their {fixed} ranks")
        asked = asked.model_copy(update={"workers": fixed})
    if asked.min_workers and asked.workers and asked.min_workers > asked.workers:
        raise refusal("resources.min_workers", f"is {asked.min_workers}, which is more than `workers`, {asked.workers}")
    gpus = asked.gpus_per_worker
    if gpus is None:
        may_have_one = caps.gpus != 0 and any(node.total.gpus for node in nodes)
        gpus = int(bool(asked.accelerator_type or (params.wants_gpu() and may_have_one)))
    shape = Resources(
        workers=asked.workers or asked.min_workers or 1,
        cpus_per_worker=asked.cpus_per_worker or _cpus(params, gpus, nodes, caps),
        gpus_per_worker=gpus,
        memory_gb_per_worker=asked.memory_gb_per_worker,
        accelerator_type=asked.accelerator_type,
    )
    if cap := Allowance(caps).exceeded_cap(shape, asked.min_workers):
        raise refusal("resources", f"{shape} is more than {cap}")
    if not asked.workers:
        shape = _enlarged(shape, params, nodes, caps)
    return shape.model_copy(update={"min_workers": None if asked.min_workers == shape.workers else asked.min_workers})


def _enlarged(shape: Resources, params: Params, nodes: Sequence[Node], caps: Caps) -> Resources:
    most = min(most_workers(shape, nodes), _MOST_GPU_WORKERS if shape.gpus_per_worker else _MOST_CPU_WORKERS)
    most = min(most, params.most_useful_workers() or most)
    larger = (shape.model_copy(update={"workers": workers}) for workers in range(most, shape.workers, -1))
    return next((each for each in larger if not Allowance(caps).exceeded_cap(each)), shape)


def _cpus(params: Params, gpus: int, nodes: Sequence[Node], caps: Caps) -> int:
    """Return the default number of CPUs for each worker.

    A job without GPUs gets one on any cluster, since the number of threads can change a result's last bits.
    """
    if not (gpus and params.feeds_gpu_from_cpus()) or caps.cpus is not None:
        return 1
    cpus_per_gpu = min((node.total.cpus / node.total.gpus for node in nodes if node.total.gpus), default=0)
    return max(1, min(int(cpus_per_gpu * gpus / 2), _MOST_DECODING_CPUS))  # the other half is for other jobs
