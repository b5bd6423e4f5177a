"""The scheduler's snapshot of the cluster, and the demand that it shows to Ray's autoscaler."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from ray.util.placement_group import PlacementGroup

from muster.wire.cluster import Avoidance, WarmGang
from muster.wire.jobs import Resources
from muster_service.gangs import cluster
from muster_service.policy.packing import Amount, Node, Placement, subtract

_MOST_DEMANDS_OF_A_SHAPE = 4
_MOST_DEMANDS = 32


class Occupancy(NamedTuple):
    """What the scheduler tells the API of the cluster."""

    nodes: list[Node]
    running: list[tuple[str, Placement]]
    """Each with its job's owner."""
    warm: list[WarmGang]
    avoided: dict[str, Avoidance]
    store_outage: str | None


class ClusterSnapshot:
    """The cluster's nodes, and the resources that other programs use on them.

    Muster knows its own gangs exactly. Ray's figures lag, so they serve only to detect other programs' work.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._unexplained: dict[str, Amount] = {}
        self._demands: dict[tuple[Resources, int, frozenset[str]], PlacementGroup] = {}

    async def refresh(self, reserved: Callable[[], list[Placement]]) -> None:
        groups = list(self._demands.values())
        nodes, available, granted = await asyncio.to_thread(
            lambda: (cluster.nodes(), cluster.available(), any(map(cluster.is_granted, groups)))
        )
        if granted:  # there is room after all, and one of the demand groups now occupies it
            self.demand({})
            self.nodes, self._unexplained = nodes, {}
            return
        expected = subtract({node.id: node.total for node in nodes}, reserved())
        before, nothing = self._unexplained, Amount()
        self._unexplained = {
            node: (free - available.get(node, free)).at_least(nothing) for node, free in expected.items()
        }
        # Resources that are missing in two snapshots in a row are really in use, and not just lagging.
        self.nodes = [
            replace(node, external=self._unexplained[node.id].at_most(before.get(node.id, nothing))) for node in nodes
        ]

    def demand(self, unmet: Mapping[str, Resources], avoiding: Mapping[Resources, frozenset[str]] = {}) -> None:
        """Keep a pending placement group for each of the first waiting jobs, and for no others."""
        shapes = list(unmet.values())
        numbered = (
            (shape, shapes[:index].count(shape), avoiding.get(shape, frozenset())) for index, shape in enumerate(shapes)
        )
        wanted = set(islice((each for each in numbered if each[1] < _MOST_DEMANDS_OF_A_SHAPE), _MOST_DEMANDS))
        for key in self._demands.keys() - wanted:
            cluster.release(self._demands.pop(key))
        for key in wanted - self._demands.keys():
            self._demands[key] = cluster.request_capacity(key[0], key[2])
