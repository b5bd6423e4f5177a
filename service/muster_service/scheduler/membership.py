"""This cluster's row in the database, and the check for a newer cluster that replaces it."""

import logging
import time
from collections.abc import Sequence

from muster_service.policy.packing import Amount, Node, Placement
from muster_service.settings import Deployment
from muster_service.store import clusters
from muster_service.store.clusters import Member, Usage
from muster_service.store.database import Database

_log = logging.getLogger(__name__)


class Membership:
    def __init__(self, deployment: Deployment, database: Database) -> None:
        settings = deployment.settings
        self._member = Member(deployment.cluster_name, settings.installation, settings.drain_s, settings.retention_s)
        self._lease_s = settings.lease_s
        self._database = database
        self._usage: Usage | None = None
        self._heartbeat_due = 0.0
        self._drain_deadline: float | None = None

    @property
    def is_superseded(self) -> bool:
        """Whether a newer cluster is alive, so this one starts no job. That ends if an upgrade fails and it dies."""
        return self._drain_deadline is not None

    @property
    def drain_is_over(self) -> bool:
        return self._drain_deadline is not None and time.monotonic() >= self._drain_deadline

    async def refresh(self, nodes: Sequence[Node], busy: Sequence[Placement], warm: Sequence[Placement]) -> None:
        usage = _usage(nodes, busy, warm)
        if usage != self._usage or time.monotonic() >= self._heartbeat_due:
            await self._database.write(clusters.heartbeat, self._member, self._lease_s, usage)
            self._usage, self._heartbeat_due = usage, time.monotonic() + self._lease_s / 4
        if self._member.installation:
            # Use the newer cluster's drain time, since its configuration also says when this cluster is deleted.
            self._update_drain(await self._database.read(clusters.successors_drain_s, self._member.name))

    async def leave(self) -> None:
        await self._database.write(clusters.deregister, self._member.name)

    def _update_drain(self, drain_s: float | None) -> None:
        if drain_s is not None and not self.is_superseded:
            _log.info("A newer cluster has come. This one starts no more jobs, and hands over its own in %g s", drain_s)
            self._drain_deadline = time.monotonic() + drain_s
        elif drain_s is None and self.is_superseded:
            _log.warning("The newer cluster is gone, so this one starts jobs again")
            self._drain_deadline = None


def _usage(nodes: Sequence[Node], busy: Sequence[Placement], warm: Sequence[Placement]) -> Usage:
    def held(gangs: Sequence[Placement]) -> Amount:
        return sum((gang.total for gang in gangs), Amount())

    uses = {"busy": held(busy), "warm": held(warm), "other": sum((node.external for node in nodes), Amount())}
    total = sum((node.total for node in nodes), Amount())
    uses["free"] = (total - sum(uses.values(), Amount())).at_least(Amount())
    return Usage(
        nodes=len(nodes),
        warm_gangs=len(warm),
        cpus={use: amount.cpus for use, amount in uses.items()},
        gpus={use: amount.gpus for use, amount in uses.items()},
    )
