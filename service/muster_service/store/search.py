"""The filters that the list of jobs and the leaderboard share, and the text that a search looks in."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from muster_service.store import shares
from muster_service.store.schema import jobs, labels, search_texts, sweep_jobs

_SEARCHED_PARAMS = ("model", "data", "manifest", "entrypoint")
_MOST_CHARACTERS = 2**14


class Filters(NamedTuple):
    owner: str | None = None
    labels: Sequence[tuple[str, str | None]] = ()
    """A label whose value is None matches any value."""
    q: str = ""
    parent: str | None = None
    shared: bool = False
    """Whether the jobs that are shared with `owner` count too. Those of the sweep `parent` always do."""


def of_owner(filters: Filters, job: sa.ColumnElement[int], owner: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    if filters.owner is None:
        return sa.true()
    return shares.is_readable(filters.owner, job, owner) if filters.shared or filters.parent else owner == filters.owner


def add_labels(connection: sa.Connection, seq: int, own: Mapping[str, str]) -> None:
    if own:
        connection.execute(labels.insert(), [{"job": seq, "key": key, "value": value} for key, value in own.items()])


def add_text(connection: sa.Connection, seq: int, request: Mapping[str, Any]) -> None:
    """Index a redacted request, so that no search can tell what a secret is."""
    connection.execute(search_texts.insert(), {"job": seq, "text": text_of(request)})


def text_of(request: Mapping[str, Any]) -> str:
    texts = dict.fromkeys(each for each in _searched(request) if isinstance(each, str))
    return "\n".join(texts).casefold().replace("\0", "")[:_MOST_CHARACTERS]


def has_text(column: sa.ColumnElement[str], q: str) -> sa.ColumnElement[bool]:
    return column.contains(q.casefold(), autoescape=True)


def jobs_with_label(key: str, value: str | None) -> sa.Select[int]:
    own = labels.alias()
    return sa.select(own.c.job).where(own.c.key == key, sa.true() if value is None else own.c.value == value)


def jobs_of_sweep(sweep_id: str) -> sa.Select[int]:
    sweep = jobs.alias()
    return sa.select(sweep_jobs.c.job).join(sweep, sweep.c.seq == sweep_jobs.c.sweep).where(sweep.c.id == sweep_id)


def _searched(request: Mapping[str, Any]) -> Iterator[object]:
    params = request.get("params") or {}
    yield from (request.get("name"), *map(params.get, _SEARCHED_PARAMS))
    if request.get("kind") == "run":
        yield params.get("code")  # A script is its own entrypoint.
    if request.get("kind") == "sweep":
        yield from _searched(params["job"])
        for values in (params["matrix"].get(f"params.{name}") for name in _SEARCHED_PARAMS):
            yield from values if isinstance(values, list) else [values]
