"""The query parameters that the list of jobs and the leaderboard share."""

import re
from typing import Annotated

from fastapi import Depends, Query

from muster.wire.base import suggestion
from muster.wire.kinds import KINDS
from muster.wire.requests import refusal
from muster_service.api.auth import CurrentCaller, OwnerQuery
from muster_service.api.backend import NO_NUL
from muster_service.store.search import Filters

_LABEL = re.compile(r"([\w./-]+)(?:[=:]([^\x00]+))?")
_SEARCH_HELP = "A text in the name, the model, the data or the entrypoint, in any case."


async def filters_from(
    caller: CurrentCaller,
    owner: OwnerQuery = None,
    label: Annotated[list[str] | None, Query(max_length=16, description="`KEY=VALUE`, or `KEY`.")] = None,
    q: Annotated[str, Query(max_length=1024, pattern=NO_NUL, description=_SEARCH_HELP)] = "",
    parent: Annotated[str | None, Query(max_length=256, pattern=NO_NUL, description="A sweep's id.")] = None,
    shared: Annotated[bool, Query(description="Also the jobs that other owners share with the caller.")] = False,
) -> Filters:
    labels = []
    for text in label or []:
        if not (match := _LABEL.fullmatch(text)):
            raise refusal("label", f"write {text!r:.80} as KEY=VALUE")
        labels.append((match[1], match[2]))
    return Filters(caller.owner_filter(owner), labels, q.strip(), parent or None, shared)


def known_kind(kind: str | None) -> str | None:
    if kind is not None and kind not in KINDS:
        raise refusal("kind", f"unknown kind {kind!r:.80}{suggestion(kind, KINDS)}")
    return kind


FiltersDep = Annotated[Filters, Depends(filters_from)]
Cursor = Annotated[str | None, Query(pattern="^[0-9]{1,18}$", description="The `next_cursor` of the page before.")]
