"""The routes that report the service's health and the cluster's state."""

from collections import defaultdict

from fastapi import APIRouter

from muster.wire.cluster import Capacity, ClusterInfo, NodeInfo, OwnerShare
from muster_service.api.auth import CurrentCaller
from muster_service.api.backend import Backend, BackendDep
from muster_service.policy.packing import Amount, subtract
from muster_service.store import caps, queue, records, schema
from muster_service.store.database import DatabaseUnavailable

router = APIRouter()
probes = APIRouter()

_WAITING_JOBS = 20


@probes.get("/healthz")
async def healthz() -> dict[str, str]:
    return {"status": "ok"}


@probes.get("/readyz")
async def readyz(backend: BackendDep) -> dict[str, str]:
    """Answer 200 when a job can be accepted, and 503 while the database is away or read-only."""
    await backend.database.write(records.ping)
    return {"status": "ready"}


@router.get("/cluster")
async def get_cluster(caller: CurrentCaller, backend: BackendDep) -> ClusterInfo:
    """Give the nodes and their totals, and the caller's own share and waiting jobs. An admin gets every owner's."""
    nodes, running, warm_gangs, avoided, store_outage = await backend.scheduler.occupancy()
    left = subtract({node.id: node.total - node.external for node in nodes}, (placement for _, placement in running))
    free = {node: amount.at_least(Amount()) for node, amount in left.items()}
    queued = await backend.database.read(records.count_queued_by_owner)
    weights = {each.owner: each.weight for each in await backend.database.read(caps.list_all)}
    held = defaultdict[str, Amount](Amount)
    for owner, placement in running:
        held[owner] += placement.total
    return ClusterInfo(
        nodes=[
            NodeInfo(
                id=node.id,
                address=node.address,
                accelerator_types=list(node.accelerator_types),
                avoided=avoided.get(node.id),
                **_capacities(node.total, free[node.id]),
            )
            for node in nodes
        ],
        **_capacities(sum((node.total for node in nodes), Amount()), sum(free.values(), Amount())),
        queue_length=sum(queued.values()),
        active_jobs=await backend.database.read(records.count, schema.ACTIVE),
        warm_gangs=warm_gangs,
        owners=[
            OwnerShare(
                owner=each, weight=weights.get(each) or 1, used=_capacity(held[each]), queued_jobs=queued.get(each, 0)
            )
            for each in sorted(held.keys() | queued.keys())
            if caller.reader in (None, each)
        ],
        waiting=await backend.database.read(queue.first_waiting, caller.reader, _WAITING_JOBS),
        outages=list(
            filter(None, [store_outage and f"The store is away. {store_outage}", await database_outage(backend)])
        ),
    )


async def database_outage(backend: Backend) -> str | None:
    """Return why the database takes no writes, or None if it does."""
    try:
        await backend.database.write(records.ping)
    except DatabaseUnavailable as error:
        return str(error)
    return None


def _capacities(total: Amount, free: Amount) -> dict[str, Capacity]:
    return {"total": _capacity(total), "used": _capacity(total - free), "free": _capacity(free)}


def _capacity(amount: Amount) -> Capacity:
    return Capacity(cpus=amount.cpus, gpus=amount.gpus, memory_gb=round(amount.memory_gb, 3))
