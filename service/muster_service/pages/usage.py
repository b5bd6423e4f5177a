"""The page that shows who holds the cluster now, what waits, and what each owner has used."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated

from fastapi import Query, Response

from muster.errors import Unavailable
from muster_service.api import status, usage
from muster_service.api.auth import CurrentCaller
from muster_service.api.backend import BackendDep
from muster_service.pages.rendering import rendered
from muster_service.pages.signing_in import page_router

router = page_router()

_PERIODS = {1: "the last 24 hours", 7: "the last 7 days", 30: "the last 30 days", 365: "the last year", 0: "all time"}


@router.get("/usage")
async def usage_page(
    caller: CurrentCaller, backend: BackendDep, days: Annotated[int, Query(ge=0, le=10_000)] = 30
) -> Response:
    cluster = None
    with suppress(Unavailable):  # The rest of the page needs no scheduler.
        cluster = await status.get_cluster(caller, backend)
    used = await usage.get_usage(caller, backend, datetime.now(UTC) - timedelta(days) if days else None)
    periods = _PERIODS | {days: _PERIODS.get(days, f"the last {days} days")}
    return rendered("usage.html", caller=caller, watched=[], cluster=cluster, used=used, days=days, periods=periods)
