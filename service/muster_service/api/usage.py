"""The route that says what each owner has used."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query

from muster.wire.requests import refusal
from muster.wire.usage import Usage
from muster_service.api.auth import CurrentCaller, OwnerQuery
from muster_service.api.backend import BackendDep
from muster_service.store import usage

router = APIRouter()

Moment = Annotated[datetime | None, Query(description="A date, or a date and a time. Without an offset, it is in UTC.")]


@router.get("/usage")
async def get_usage(
    caller: CurrentCaller, backend: BackendDep, since: Moment = None, until: Moment = None, owner: OwnerQuery = None
) -> Usage:
    """Give the CPU and GPU time within the period, that of deleted jobs too, and the bytes stored at its end.

    By default the period is all time. Only an admin sees other owners.
    """
    since, until = (each and each.replace(tzinfo=each.tzinfo or UTC) for each in (since, until))
    if since and since > (until or datetime.now(UTC)):
        raise refusal("since", f"is later than {'`until`' if until else 'now'}")
    period = (each.timestamp() if each else None for each in (since, until))
    owners = await backend.database.read(usage.by_owner, caller.owner_filter(owner), *period)
    return Usage(since=since, until=until, owners=owners)
