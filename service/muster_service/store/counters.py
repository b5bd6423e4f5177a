"""The counters behind the metrics. They are written with the change that they count, and outlive deleted jobs.

Each event inserts rows, so that no two transactions wait for one counter. `compact` sums the rows periodically.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

import sqlalchemy as sa

from muster_service.store.schema import counter_rows

BUCKETS_S = ("0.1", "0.5", "1", "5", "15", "60", "300", "900", "3600", "14400", "86400", "+Inf")
SUM = "sum"


class Name(StrEnum):
    ATTEMPTS = "attempts"
    INTERRUPTIONS = "interruptions"
    ENDINGS = "endings"
    FAILURES = "failures"
    WAIT = "wait"
    DURATION = "duration"
    RESULT = "result"
    ARTIFACT_BYTES = "artifact_bytes"


class Cause(StrEnum):
    """Why an attempt has put its job back in the queue."""

    LOST = "lost"
    HANDED_BACK = "handed_back"
    PREEMPTED = "preempted"
    RESIZED = "resized"


class Key(NamedTuple):
    name: str
    kind: str
    label: str = ""


_COUNTED_IN_RESULTS = ("bytes", "samples", "succeeded")


def count_attempt(connection: sa.Connection, kind: str, waited_s: float, *, warm: bool) -> None:
    _add(connection, {Key(Name.ATTEMPTS, kind, "warm" if warm else "cold"): 1} | _observed(Name.WAIT, kind, waited_s))


def count_interruption(connection: sa.Connection, kind: str, cause: Cause) -> None:
    _add(connection, {Key(Name.INTERRUPTIONS, kind, cause): 1})


def count_endings(connection: sa.Connection, ended: Iterable[Mapping[Any, Any]], artifact_bytes: int) -> None:
    amounts = ((*key, amount) for job in ended for key, amount in _of_ending(job, artifact_bytes).items())
    _add(connection, _summed(amounts))


def totals(connection: sa.Connection) -> defaultdict[Key, float]:
    key = (counter_rows.c.name, counter_rows.c.kind, counter_rows.c.label)
    return _summed(connection.execute(sa.select(*key, sa.func.sum(counter_rows.c.amount)).group_by(*key)))


def compact(connection: sa.Connection) -> None:
    """Replace each counter's rows with their sum. Schedulers may do this at once, since only one can delete a row."""
    taken = counter_rows.delete().returning(
        counter_rows.c.name, counter_rows.c.kind, counter_rows.c.label, counter_rows.c.amount
    )
    _add(connection, _summed(connection.execute(taken)))


def _of_ending(job: Mapping[Any, Any], artifact_bytes: int) -> dict[Key, float]:
    kind = job["kind"]
    amounts: dict[Key, float] = {
        Key(Name.ENDINGS, kind, job["state"]): 1,
        Key(Name.ARTIFACT_BYTES, kind): artifact_bytes,
    }
    if job["error"]:
        amounts[Key(Name.FAILURES, kind, job["error"]["code"])] = 1
    if job["started_at"]:
        amounts |= _observed(Name.DURATION, kind, job["finished_at"] - job["started_at"])
    for field in _COUNTED_IN_RESULTS:
        amounts[Key(Name.RESULT, kind, field)] = (job["result"] or {}).get(field, 0)
    return amounts


def _summed(rows: Iterable[Any]) -> defaultdict[Key, float]:
    sums = defaultdict[Key, float](float)
    for *key, amount in rows:
        sums[Key(*key)] += amount
    return sums


def _observed(name: Name, kind: str, seconds: float) -> dict[Key, float]:
    bucket = next(bound for bound in BUCKETS_S if seconds <= float(bound))
    return {Key(name, kind, bucket): 1, Key(name, kind, SUM): max(seconds, 0)}


def _add(connection: sa.Connection, amounts: Mapping[Key, float]) -> None:
    if rows := [key._asdict() | {"amount": amount} for key, amount in amounts.items() if amount]:
        connection.execute(counter_rows.insert(), rows)
