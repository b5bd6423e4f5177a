"""Renews many attempts' leases at once, and stores their progress and logs. It is fenced, and safe to repeat."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from muster.wire.jobs import State
from muster_service.store import usage
from muster_service.store.attempts import Fence, Lines, append_lines
from muster_service.store.database import Now
from muster_service.store.schema import ACTIVE, jobs, logs

_RENEW_BELOW = 0.9
"""A lease is renewed once less than this share of it is left."""

_THESE = jobs.c.seq.in_(sa.bindparam("jobs", expanding=True))
_STANDING = sa.select(jobs.c.seq, jobs.c.attempt, jobs.c.state, jobs.c.lease_until - Now()).where(_THESE)
_LOCK = _STANDING.with_for_update(skip_locked=True, key_share=True)
_LAST_ROW = sa.select(sa.func.max(logs.c.seq)).where(logs.c.job == jobs.c.seq).scalar_subquery()
_LAST_ROWS = sa.select(jobs.c.seq, _LAST_ROW).where(_THESE)
_UPDATE = jobs.update().where(jobs.c.seq == sa.bindparam("job"))
_INSERT_LINES = logs.insert().returning(logs.c.job, logs.c.seq)


class Beat(NamedTuple):
    fence: Fence
    changes: Mapping[str, Any] = {}
    """The columns of the job that have new values."""
    lines: Lines = Lines()


class Answer(NamedTuple):
    standing: Literal["held", "cancelled", "lost"]
    """A cancelled job's attempt keeps its lease and its log until it has stopped. A lost one's beat has no effect."""
    cursor: int = 0


def record(connection: sa.Connection, beats: Sequence[Beat], lease_s: float) -> dict[Fence, Answer]:
    """Store the beats. One whose job another transaction has locked gets no answer, and does not hold up the rest."""
    locked = {row[0]: row for row in connection.execute(_LOCK, {"jobs": [beat.fence.seq for beat in beats]})}
    absent = [beat.fence.seq for beat in beats if beat.fence.seq not in locked]
    busy = set(connection.scalars(_STANDING, {"jobs": absent})) if absent else set()
    answers, current, due, stopping = {}, [], [], []
    updates: dict[tuple[str, ...], list[dict[str, Any]]] = defaultdict(list)
    for beat in (each for each in beats if each.fence.seq not in busy):
        seq, attempt, state, left_s = locked.get(beat.fence.seq) or (None,) * 4
        if attempt != beat.fence.attempt or left_s is None or state not in (*ACTIVE, State.CANCELLED):
            answers[beat.fence] = Answer("lost")
            continue
        current.append(beat)
        answers[beat.fence] = Answer("cancelled" if state == State.CANCELLED else "held", beat.lines.cursor)
        if state == State.CANCELLED:
            stopping.append(seq)
            continue
        if beat.changes:
            updates[tuple(beat.changes)].append({"job": seq, **beat.changes})
        if left_s < _RENEW_BELOW * lease_s:
            due.append(seq)
    for rows in updates.values():
        connection.execute(_UPDATE, rows)
    if due:
        connection.execute(jobs.update().where(_THESE).values(lease_until=Now() + lease_s), {"jobs": due})
    if stopping:
        renewal = jobs.update().where(_THESE).values(lease_until=Now() + lease_s, files_due=Now() + lease_s)
        connection.execute(renewal, {"jobs": stopping})
    renewed = {*due, *stopping}
    usage.extend(connection, ((fence.seq, fence.attempt) for fence, _, _ in current if fence.seq in renewed))
    printed = [beat for beat in current if beat.lines.texts]
    cursors = _append_all(connection, printed)
    return answers | {beat.fence: answers[beat.fence]._replace(cursor=cursors[beat.fence.seq]) for beat in printed}


def _append_all(connection: sa.Connection, beats: Sequence[Beat]) -> dict[int, int]:
    """Append the beats' lines, and return each job's cursor."""
    if not beats:
        return {}
    last_rows = dict(connection.execute(_LAST_ROWS, {"jobs": [each.fence.seq for each in beats]}).all())
    cursors, rows = {}, []
    for fence, _, lines in beats:
        if (last_rows[fence.seq] or 0) > lines.cursor:  # An earlier try may have stored some of them.
            cursors[fence.seq] = append_lines(connection, fence, lines)
        else:
            rows += [
                {"job": fence.seq, "attempt": fence.attempt, "rank": rank, "lines": text} for rank, text in lines.texts
            ]
    for seq, row in sorted(map(tuple, connection.execute(_INSERT_LINES, rows))) if rows else ():
        cursors[seq] = row
    return cursors
