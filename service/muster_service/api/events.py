"""The route that streams a job's state and progress as server-sent events. FastAPI adds the keep-alive comments."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel

from muster_service.api.auth import JobId
from muster_service.api.backend import BackendDep
from muster_service.api.jobs import job_with_place
from muster_service.store import records
from muster_service.store.database import DatabaseUnavailable
from muster_service.store.errors import NoSuchJob

router = APIRouter()

_POLL_S = 0.25
# Some readers end a line at these characters, which JSON does not have to escape.
_LINE_BREAK_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


async def _stream_deadline(
    job_id: JobId,
    backend: BackendDep,
    wait: Annotated[float | None, Query(ge=0, description="End after so many seconds.")] = None,
) -> float:
    """Check that the job exists, and return the time at which its stream ends.

    This is a dependency because the route's body runs after the 200 is sent, too late for a 404 or a 503.
    """
    await backend.database.read(records.state_and_progress, job_id)
    return time.monotonic() + (float("inf") if wait is None else wait)


@router.get("/jobs/{id}/events", response_class=EventSourceResponse)
async def get_events(
    job_id: JobId, backend: BackendDep, deadline: Annotated[float, Depends(_stream_deadline)]
) -> AsyncIterator[ServerSentEvent]:
    """Stream the job's changes until it ends.

    A `state` event has the whole job, and comes at once and at each change of state. A `progress` event has only the
    job's progress.
    """
    state, progress = None, None
    with backend.scheduler.ending_of(job_id) as ended, suppress(NoSuchJob):
        while True:
            ended.clear()
            with suppress(DatabaseUnavailable):
                new_state, new_progress = await backend.database.read(records.state_and_progress, job_id)
                if new_state != state:
                    job = await job_with_place(job_id, backend)
                    yield _event("state", job)
                    if job.state.ended:
                        return
                elif new_progress != progress:
                    yield _event("progress", new_progress)
                state, progress = new_state, new_progress
            if time.monotonic() >= deadline:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), min(_POLL_S, deadline - time.monotonic()))


def _event(name: str, data: BaseModel) -> ServerSentEvent:
    return ServerSentEvent(event=name, raw_data=data.model_dump_json().translate(_LINE_BREAK_ESCAPES))
