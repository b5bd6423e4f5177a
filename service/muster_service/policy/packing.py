"""Resource arithmetic, and the packing of a gang onto as few nodes as possible."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Self

from muster.wire.jobs import Resources

if TYPE_CHECKING:
    from muster_service.settings import NodeGroup

_PARTS = 10_000  # Ray counts a CPU in this many parts
_GB = 10**9


@dataclass(frozen=True, slots=True)
class Amount:
    """An amount of CPU, GPU and memory. It holds integers, so that sums never drift."""

    cpu_parts: int = 0
    gpus: int = 0
    memory_bytes: int = 0

    @classmethod
    def per_worker(cls, shape: Resources) -> Self:
        memory_bytes = round((shape.memory_gb_per_worker or 0) * _GB)
        return cls(round(shape.cpus_per_worker * _PARTS), shape.gpus_per_worker, memory_bytes)

    @classmethod
    def from_ray(cls, resources: Mapping[str, float]) -> Self:
        cpus, gpus, memory = (resources.get(name, 0) for name in ("CPU", "GPU", "memory"))
        return cls(round(cpus * _PARTS), int(gpus), int(memory))

    @property
    def cpus(self) -> float:
        return self.cpu_parts / _PARTS

    @property
    def memory_gb(self) -> float:
        return self.memory_bytes / _GB

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.cpu_parts + other.cpu_parts, self.gpus + other.gpus, self.memory_bytes + other.memory_bytes)

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(self.cpu_parts - other.cpu_parts, self.gpus - other.gpus, self.memory_bytes - other.memory_bytes)

    def __mul__(self, times: int) -> "Amount":
        return Amount(self.cpu_parts * times, self.gpus * times, self.memory_bytes * times)

    def at_most(self, other: "Amount") -> "Amount":
        return Amount(*map(min, self._pairs(other)))

    def at_least(self, other: "Amount") -> "Amount":
        return Amount(*map(max, self._pairs(other)))

    def holds(self, need: "Amount") -> int:
        """Return how many times `need` fits, ignoring the resources that it does not ask for."""
        times = self.cpu_parts // need.cpu_parts  # Every worker asks for some CPU.
        if need.gpus:
            times = min(times, self.gpus // need.gpus)
        if need.memory_bytes:
            times = min(times, self.memory_bytes // need.memory_bytes)
        return max(times, 0)

    def dominant_share(self, whole: "Amount") -> float:
        """Return the largest share that this is of any of the whole's resources."""
        return max((part / total for part, total in self._pairs(whole) if total), default=0)

    def _pairs(self, other: "Amount") -> list[tuple[int, int]]:
        return [
            (self.cpu_parts, other.cpu_parts),
            (self.gpus, other.gpus),
            (self.memory_bytes, other.memory_bytes),
        ]


@dataclass(frozen=True)
class Node:
    id: str
    total: Amount
    accelerator_types: tuple[str, ...] = ()
    """A node can have several, since Ray adds the type that it detects to any that the operator gives."""
    address: str = ""
    external: Amount = Amount()
    """The resources taken by work on the Ray cluster that is not Muster's."""

    def suits(self, shape: Resources) -> bool:
        return shape.accelerator_type in (None, *self.accelerator_types)


@dataclass(frozen=True)
class Placement:
    shape: Resources
    nodes: tuple[str, ...]
    """The id of each worker's node."""

    @cached_property
    def by_node(self) -> Mapping[str, Amount]:
        need = Amount.per_worker(self.shape)
        return {node: need * workers for node, workers in Counter(self.nodes).items()}

    @cached_property
    def total(self) -> Amount:
        return Amount.per_worker(self.shape) * len(self.nodes)

    def fits(self, room: Mapping[str, Amount]) -> bool:
        return all(room.get(node, Amount()).holds(amount) for node, amount in self.by_node.items())


@lru_cache(10_000)
def gang_of(shape: Resources, workers: int) -> Resources:
    """Return the shape of one gang, with so many of a job's workers."""
    return shape.model_copy(update={"workers": workers, "min_workers": None})


def add(room: Mapping[str, Amount], placement: Placement) -> dict[str, Amount]:
    """Return `room` with what the placement would free."""
    return {node: amount + placement.by_node.get(node, Amount()) for node, amount in room.items()}


def subtract(room: Mapping[str, Amount], placements: Iterable[Placement]) -> dict[str, Amount]:
    """Return what the placements leave of `room` on each node. An amount may be negative."""
    left = dict(room)
    for placement in placements:
        for node, amount in placement.by_node.items():
            if node in left:
                left[node] -= amount
    return left


def pack(shape: Resources, nodes: Sequence[Node], room: Mapping[str, Amount]) -> Placement | None:
    """Place a gang within `room`, or return None if it does not fit.

    This fills the nodes with the most room first, and puts the rest on the best-fitting node, so large gaps stay whole.
    """
    need = Amount.per_worker(shape)
    holds = {node: room[node.id].holds(need) for node in nodes if node.suits(shape)}
    if sum(holds.values()) < shape.workers:
        return None
    chosen: list[str] = []
    while left := shape.workers - len(chosen):
        if enough := [node for node in holds if holds[node] >= left]:
            # The CPUs beside GPUs are best kept for jobs that use those GPUs.
            node = min(enough, key=lambda node: (node.total.gpus > 0, holds[node], node.id))
        else:
            node = max(holds, key=lambda node: (holds[node], node.id))
        chosen += [node.id] * min(left, holds.pop(node))
    return Placement(shape, tuple(chosen))


def place(shape: Resources, nodes: Sequence[Node], room: Mapping[str, Amount]) -> Placement:
    """Place a gang that is known to fit."""
    placement = pack(shape, nodes, room)
    assert placement is not None
    return placement


def workers_fitting(shape: Resources, nodes: Sequence[Node], room: Mapping[str, Amount]) -> int:
    """Return how many workers of this size fit in `room`."""
    need = Amount.per_worker(shape)
    return sum(room[node.id].holds(need) for node in nodes if node.suits(shape))


def most_workers(shape: Resources, nodes: Sequence[Node]) -> int:
    """Return how many workers of this size fit on these nodes when they are empty."""
    return workers_fitting(shape, nodes, {node.id: node.total for node in nodes})


def why_unschedulable(shape: Resources, nodes: Sequence[Node], at_most: Sequence[Node] = ()) -> str | None:
    """Return why the present nodes cannot hold this shape, or None if they can. `at_most` is the largest cluster."""
    if most_workers(shape, nodes) >= shape.fewest_workers:
        return None
    if most_workers(shape, at_most) >= shape.fewest_workers:
        return f"waiting for the autoscaler to add nodes for {shape}"
    nodes, cluster = (at_most, "this cluster at its largest") if at_most else (nodes, "this cluster")
    suitable = [node.total for node in nodes if node.suits(shape)]
    if not suitable:
        types = sorted({each for node in nodes for each in node.accelerator_types})
        has = f"it has no {shape.accelerator_type} node (its accelerators: {', '.join(types) or 'none'})"
    else:
        total = sum(suitable, Amount())
        has = f"its {len(suitable)} suitable node(s) have {total.cpus:g} CPU and {total.gpus} GPU"
        has += f" and {total.memory_gb:.1f} GB of memory" if shape.memory_gb_per_worker else ""
    return f"{shape} cannot fit on {cluster}: {has}; waiting for it to grow"


def nodes_at_most(groups: Sequence["NodeGroup"]) -> list[Node]:
    """Return the cluster as it would be if its autoscaler added every node that it may."""
    return [
        Node(f"{index}.{number}", Amount.from_ray(resources), tuple(filter(None, [group.accelerator_type])))
        for index, group in enumerate(groups)
        for resources in [{"CPU": group.cpus, "GPU": group.gpus, "memory": group.memory_gb * _GB}]
        for number in range(group.max_nodes)
    ]
