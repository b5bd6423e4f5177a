"""The Ray clusters that use this database. In an upgrade there are two, and the older one drains."""

from typing import NamedTuple

import sqlalchemy as sa
from pydantic import BaseModel

from muster_service.store.database import Now, insert_for
from muster_service.store.schema import clusters

_FORGOTTEN_AFTER_S = 86_400

_newer = clusters.alias("newer")
_SUCCESSORS_DRAIN_S = (
    sa.select(_newer.c.drain_s)
    .where(_newer.c.installation == clusters.c.installation, _newer.c.first_seen > clusters.c.first_seen)
    .where(_newer.c.alive_until > Now())
    .order_by(_newer.c.first_seen.desc())
    .limit(1)
    .scalar_subquery()
)


class Member(NamedTuple):
    name: str
    installation: str | None
    drain_s: float
    retention_s: float | None = None


class Usage(BaseModel):
    nodes: int = 0
    warm_gangs: int = 0
    cpus: dict[str, float] = {}
    """The CPUs by use: `busy`, `warm`, `other` or `free`."""
    gpus: dict[str, float] = {}


class Alive(NamedTuple):
    usage: Usage
    superseded: bool


def heartbeat(connection: sa.Connection, member: Member, lease_s: float, usage: Usage) -> None:
    """Mark the cluster as alive. It keeps `first_seen`, so that an outage cannot make an older cluster the newer."""
    values = {"alive_until": Now() + lease_s, "usage": usage.model_dump(), "retention_s": member.retention_s}
    insert = insert_for(connection, clusters).values(member._asdict() | values | {"first_seen": Now()})
    connection.execute(insert.on_conflict_do_update(index_elements=[clusters.c.name], set_=values))


def deregister(connection: sa.Connection, name: str) -> None:
    connection.execute(clusters.update().where(clusters.c.name == name).values(alive_until=Now()))


def forget_old(connection: sa.Connection) -> None:
    connection.execute(clusters.delete().where(clusters.c.alive_until < Now() - _FORGOTTEN_AFTER_S))


def successors_drain_s(connection: sa.Connection, name: str) -> float | None:
    """Return the drain time of the newest live cluster that replaces this one in its installation, or None."""
    drain_s: float | None = connection.scalar(
        sa.select(_SUCCESSORS_DRAIN_S).select_from(clusters).where(clusters.c.name == name)
    )
    return drain_s


def alive(connection: sa.Connection) -> list[Alive]:
    rows = connection.execute(sa.select(clusters.c.usage, _SUCCESSORS_DRAIN_S).where(clusters.c.alive_until > Now()))
    return [Alive(Usage.model_validate(usage), drain_s is not None) for usage, drain_s in rows]
