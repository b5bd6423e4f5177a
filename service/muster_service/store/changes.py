"""Changes what an owner may change of a job: its name, labels, pin and readers."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from muster.wire.jobs import ErrorCode, JobError, JobInfo, State
from muster.wire.redaction import redact_json
from muster.wire.requests import JobChanges
from muster_service.store import endings, records, search, shares
from muster_service.store.errors import NoSuchJob
from muster_service.store.schema import dependencies, evaluations, jobs, labels, requests, search_texts


def apply(connection: sa.Connection, job_id: str, changes: JobChanges) -> JobInfo:
    locking = sa.select(jobs.c.seq).with_for_update(key_share=True)
    if (seq := connection.scalar(locking.where(jobs.c.id == job_id))) is None:
        raise NoSuchJob(job_id)
    given = changes.model_fields_set
    if "pinned" in given:
        connection.execute(jobs.update().where(jobs.c.seq == seq).values(pinned=changes.pinned))
    if "shared_with" in given:
        children = locking.where(jobs.c.seq.in_(search.jobs_of_sweep(job_id))).order_by(jobs.c.seq)
        seqs = [seq, *connection.scalars(children)]
        shares.put(connection, seqs, changes.shared_with)
        _fail_former_readers(connection, seqs)
    if "labels" in given:
        connection.execute(labels.delete().where(labels.c.job == seq))
        search.add_labels(connection, seq, changes.labels)
    if fields := changes.model_dump(include=given & {"name", "labels"}):
        shown = _change_request(connection, seq, fields)
        if "name" in given:
            _rename(connection, seq, shown)
    return records.get(connection, job_id)


def _fail_former_readers(connection: sa.Connection, seqs: Sequence[int]) -> None:
    """Fail their queued jobs, which would otherwise learn how these end, and keep them from being deleted."""
    parent = jobs.alias("parent")
    waiting = (
        sa.select(jobs.c.seq, jobs.c.owner, parent.c.id)
        .select_from(dependencies)
        .join(jobs, jobs.c.seq == dependencies.c.job)
        .join(parent, parent.c.seq == dependencies.c.parent)
        .join(requests, requests.c.job == jobs.c.seq)
        .where(dependencies.c.parent.in_(seqs), jobs.c.state == State.QUEUED, requests.c.confined)
    )
    lost = waiting.where(~shares.is_readable(jobs.c.owner, parent.c.seq, parent.c.owner)).order_by(jobs.c.seq)
    for seq, owner, parent_id in connection.execute(lost).all():
        message = f"It needs job {parent_id}, which is no longer shared with {owner}"
        error = JobError(code=ErrorCode.DEPENDENCY_FAILED, message=message).model_dump()
        endings.end(connection, (jobs.c.seq == seq) & (jobs.c.state == State.QUEUED), State.FAILED, error=error)


def _change_request(connection: sa.Connection, seq: int, fields: dict[str, Any]) -> dict[str, Any]:
    """Store the fields in the request, so that a retry has them too. Return the request as it is shown."""
    own = requests.c.job == seq
    shown, whole = connection.execute(sa.select(requests.c.request, requests.c.secret_request).where(own)).one()
    shown, whole = dict(shown | redact_json(fields)), (whole or shown) | fields
    columns = {"request": shown, "request_bytes": len(json.dumps(shown))}
    connection.execute(requests.update().where(own).values(secret_request=None if whole == shown else whole, **columns))
    return shown


def _rename(connection: sa.Connection, seq: int, request: Mapping[str, Any]) -> None:
    connection.execute(jobs.update().where(jobs.c.seq == seq).values(name=request["name"]))
    connection.execute(search_texts.update().where(search_texts.c.job == seq).values(text=search.text_of(request)))
    if summary := connection.scalar(sa.select(evaluations.c.summary).where(evaluations.c.job == seq)):
        renamed = summary | {"name": request["name"]}
        connection.execute(evaluations.update().where(evaluations.c.job == seq).values(summary=renamed))
