"""Each owner's quotas, called caps. A check locks the owner's row, so that it holds across replicas and schedulers."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace

import sqlalchemy as sa

from muster.wire.access import Caps
from muster.wire.jobs import Resources, State
from muster_service.store.database import upsert
from muster_service.store.errors import QueueFull
from muster_service.store.schema import ACTIVE, caps, jobs

_OF_AN_OWNER = sa.select(caps).where(caps.c.owner == sa.bindparam("owner"))
_LOCKED = _OF_AN_OWNER.with_for_update()
_OF_A_JOB = (
    sa.select(caps, jobs.c.shape)
    .join_from(jobs, caps, jobs.c.owner == caps.c.owner)
    .where(jobs.c.id == sa.bindparam("job_id"))
    .with_for_update(of=caps)
)
_QUEUED = sa.select(sa.func.count()).where(jobs.c.owner == sa.bindparam("owner"), jobs.c.state == State.QUEUED)
_TOLERANCE = 1e-6  # 3 x 1.1 CPUs is within a cap of 3.3


@dataclass(frozen=True)
class Allowance:
    """An owner's caps, and the resources that are counted against them."""

    caps: Caps
    cpus: float = 0
    gpus: int = 0
    memory_gb: float = 0

    def taking(self, shape: Resources, workers: int | None = None) -> "Allowance":
        """Return this allowance with a gang counted against it, or so many of its workers, or so many fewer."""
        workers = shape.fewest_workers if workers is None else workers
        threads = max(shape.cpus_per_worker, 1)  # However little a rank reserves, it runs a whole thread.
        return replace(
            self,
            cpus=self.cpus + workers * threads,
            gpus=self.gpus + workers * shape.gpus_per_worker,
            memory_gb=self.memory_gb + workers * (shape.memory_gb_per_worker or 0),
        )

    def most_workers(self, shape: Resources) -> int:
        """Return how many of the shape's workers the caps allow."""
        counts = range(1, shape.workers + 1)
        return bisect_left(counts, True, key=lambda workers: bool(self.exceeded_cap(shape, workers)))

    def unused(self) -> "Allowance":
        """Return the same caps, with nothing counted against them."""
        return Allowance(self.caps)

    def exceeded_cap(self, shape: Resources, workers: int | None = None) -> str | None:
        """Describe the cap that a gang of this shape would exceed, or return None."""
        limits, after = self.caps, self.taking(shape, workers)
        if shape.gpus_per_worker and limits.gpus is not None and after.gpus > limits.gpus:
            return f"{limits.owner}'s cap of {limits.gpus} GPUs"
        if limits.cpus is not None and after.cpus > limits.cpus + _TOLERANCE:
            return f"{limits.owner}'s cap of {limits.cpus:g} CPUs"
        if (
            shape.memory_gb_per_worker
            and limits.memory_gb is not None
            and after.memory_gb > limits.memory_gb + _TOLERANCE
        ):
            return f"{limits.owner}'s cap of {limits.memory_gb:g} GB of memory"
        return None


def get(connection: sa.Connection, owner: str, *, lock: bool = False) -> Caps:
    row = connection.execute(_LOCKED if lock else _OF_AN_OWNER, {"owner": owner}).mappings().first()
    return Caps(**row) if row else Caps(owner=owner)


def list_all(connection: sa.Connection) -> list[Caps]:
    return [Caps(**row) for row in connection.execute(sa.select(caps).order_by(caps.c.owner)).mappings()]


def put(connection: sa.Connection, limits: Caps) -> Caps:
    """Write the caps that were set on `limits`, keep the owner's others, and return them all."""
    named = upsert(connection, caps, limits.model_dump(exclude_unset=True))
    stored = Caps(**connection.execute(named.returning(caps)).mappings().one())
    if not stored.model_dump(exclude={"owner"}, exclude_none=True):
        connection.execute(caps.delete().where(caps.c.owner == limits.owner))
    return stored


def check_queue(connection: sa.Connection, limits: Caps) -> None:
    owner, most = limits.owner, limits.queued_jobs
    if most is not None and connection.execute(_QUEUED, {"owner": owner}).scalar_one() >= most:
        raise QueueFull(f"{owner} has reached the cap of {most:,} queued jobs; wait for one to start, or cancel one")


def allowances(connection: sa.Connection, launched: Mapping[str, tuple[str, Resources]]) -> dict[str, Allowance]:
    """Return each capped owner's allowance. `launched` has the owner and shape of jobs that may not be claimed yet."""
    return {limits.owner: _left(connection, limits, launched) for limits in list_all(connection)}


def admits(connection: sa.Connection, job_id: str, workers: int | None) -> bool:
    row = connection.execute(_OF_A_JOB, {"job_id": job_id}).mappings().first()
    return row is None or not _left(connection, Caps(**row), {}).exceeded_cap(
        Resources.model_validate_json(row["shape"]), workers
    )


def _left(connection: sa.Connection, limits: Caps, launched: Mapping[str, tuple[str, Resources]]) -> Allowance:
    allowance = Allowance(limits)
    if limits.cpus is limits.gpus is limits.memory_gb is None:
        return allowance
    active = sa.select(jobs.c.id, jobs.c.shape, jobs.c.workers)
    for job in connection.execute(active.where(jobs.c.owner == limits.owner, jobs.c.state.in_(ACTIVE))):
        if job.id not in launched:
            allowance = allowance.taking(Resources.model_validate_json(job.shape), job.workers)
    for owner, shape in launched.values():
        allowance = allowance.taking(shape) if owner == limits.owner else allowance
    return allowance
