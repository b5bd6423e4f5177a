"""The outbox of webhooks. A row is added with its job, and becomes due in the transaction that ends the job."""

import json
from typing import NamedTuple

import sqlalchemy as sa

from muster.wire.jobs import JobInfo
from muster.wire.notify import Notification, Notify
from muster_service.store.database import Now
from muster_service.store.schema import jobs, webhooks

_IS_DUE = webhooks.c.due_at <= Now()


class Delivery(NamedTuple):
    job_id: str
    url: str
    secret: str
    body: str
    tries: int
    """This one included."""


def add(connection: sa.Connection, job_id: str, notify: Notify) -> None:
    connection.execute(webhooks.insert(), {"job_id": job_id, "tries": 0, **notify.model_dump()})


def make_due(connection: sa.Connection, job: JobInfo) -> None:
    data = job.model_dump(mode="json")
    body = json.dumps({"type": "job.ended", "timestamp": data["finished_at"], "data": data}, separators=(",", ":"))
    connection.execute(webhooks.update().where(webhooks.c.job_id == job.id).values(body=body, due_at=Now()))


def any_is_due(connection: sa.Connection) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(_IS_DUE))))


def claim(connection: sa.Connection, most: int, lease_s: float) -> list[Delivery]:
    """Take some that are due. One that is not settled within the lease, since its scheduler died, is due again."""
    due = sa.select(webhooks.c.job_id).where(_IS_DUE).order_by(webhooks.c.due_at).limit(most)
    ours = webhooks.c.job_id.in_(connection.scalars(due.with_for_update(skip_locked=True)).all())
    taken = webhooks.update().where(ours).values(due_at=Now() + lease_s, tries=webhooks.c.tries + 1)
    return [Delivery(*row) for row in connection.execute(taken.returning(*webhooks.c[Delivery._fields]))]


def settle(connection: sa.Connection, job_id: str, outcome: Notification, pause_s: float) -> None:
    """Record a try. The row goes, and its secret with it, unless the delivery is to be tried again after the pause."""
    ours = (webhooks.c.job_id == job_id) & (webhooks.c.tries == outcome.tries)
    change = webhooks.update().values(due_at=Now() + pause_s) if outcome.state == "pending" else webhooks.delete()
    if connection.execute(change.where(ours)).rowcount:
        connection.execute(jobs.update().where(jobs.c.id == job_id).values(notification=outcome.model_dump()))
