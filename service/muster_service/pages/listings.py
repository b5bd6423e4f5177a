"""The pages that list jobs: all of them, and the leaderboard."""

from collections.abc import Iterator
from typing import Any, Literal

from fastapi import Request, Response

from muster._text.comparisons import board_note, board_title
from muster._text.settings import settings_text
from muster._text.summary import brief_uri
from muster.errors import BadRequest
from muster.wire.jobs import State
from muster.wire.kinds import KINDS
from muster.wire.leaderboard import LeaderboardTable
from muster_service.api import comparing, jobs, status
from muster_service.api.auth import Caller, CurrentCaller
from muster_service.api.backend import BackendDep
from muster_service.api.filters import filters_from
from muster_service.pages.rendering import rendered
from muster_service.pages.signing_in import page_router
from muster_service.pages.site import Cursor, Text
from muster_service.store.search import Filters
from muster_workers.base.blocks import Estimates, Row

router = page_router()

ROWS = 50
_BOARD_ROWS = 20


@router.get("/")
async def list_page(
    request: Request,
    caller: CurrentCaller,
    backend: BackendDep,
    q: Text = "",
    state: State | Literal[""] = "",
    kind: Text = "",
    owner: Text = "",
    label: Text = "",
    parent: Text = "",
    shared: Text = "",
    against: Text = "",
    cursor: Cursor = "",
) -> Response:
    """`against` is a job that has been chosen for a comparison already."""
    chosen = {"q": q, "state": state, "kind": kind, "owner": owner, "label": label, "parent": parent, "shared": shared}
    shown: dict[str, Any] = {"caller": caller, "chosen": chosen, "against": against, "states": State, "kinds": KINDS}
    try:
        found = await jobs.list_jobs(backend, await _filters(caller, chosen), state or None, kind or None, ROWS, cursor)
    except BadRequest as mistake:
        return rendered("jobs.html", 422, **shown, mistake=str(mistake))
    older = _next_page(request, found.next_cursor)
    return rendered("jobs.html", **shown, outage=await status.database_outage(backend), jobs=found.jobs, older=older)


@router.get("/leaderboard")
async def leaderboard_page(
    request: Request,
    caller: CurrentCaller,
    backend: BackendDep,
    q: Text = "",
    metric: Text = "",
    owner: Text = "",
    label: Text = "",
    parent: Text = "",
    shared: Text = "",
    whole: bool = False,
    cursor: Cursor = "",
) -> Response:
    chosen = {"q": q, "metric": metric, "owner": owner, "label": label, "parent": parent, "shared": shared}
    shown: dict[str, Any] = {"caller": caller, "chosen": chosen, "watched": []}
    try:
        filters, rows = await _filters(caller, chosen), 1000 if whole else _BOARD_ROWS
        found = await comparing.get_leaderboard(backend, filters, metric.strip() or None, rows, cursor)
    except BadRequest as mistake:
        return rendered("leaderboard.html", 422, **shown, mistake=str(mistake))
    is_cut = not whole and any(table.total > len(table.rows) for table in found.tables)
    return rendered(
        "leaderboard.html",
        **shown,
        blocks=[
            Estimates(
                board_title(each),
                list(_rows(each)),
                ("Model", each.metric, "Job"),
                lists_jobs=True,
                note=board_note(each),
            )
            for each in found.tables
        ],
        metrics=list(dict.fromkeys(name for table in found.tables for row in table.rows[:1] for name in row.metrics)),
        more=is_cut and f"?{request.url.include_query_params(whole='true').query}",
        older=_next_page(request, found.next_cursor),
    )


async def _filters(caller: Caller, chosen: dict[str, str]) -> Filters:
    owner, label = chosen["owner"].strip(), chosen["label"].strip()
    labels, shared = [label] if label else None, bool(chosen["shared"])
    return await filters_from(caller, owner or None, labels, chosen["q"], chosen["parent"], shared)


def _next_page(request: Request, cursor: str | None) -> str | None:
    return cursor and f"?{request.url.include_query_params(cursor=cursor).query}"


def _rows(table: LeaderboardTable) -> Iterator[Row]:
    for row in table.rows:
        label = brief_uri(f"{row.rank}. {row.model}" if row.rank else row.model)
        differences = brief_uri(settings_text(row.differences))
        # A sweep's job is named for what differs.
        name = row.name if row.name and "=" not in row.name else None
        remark = "missed its require" * (row.state == State.FAILED)
        yield Row(
            label,
            row.value,
            row.interval,
            row.job,
            remark,
            ": ".join(filter(None, [name, differences])) or row.name or "",
        )
