"""What all pages share: their static files, the check that keeps an open page true, and the page for no page."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import Field

from muster.wire.problems import Problem
from muster_service.api import auth
from muster_service.api.auth import CurrentCaller
from muster_service.api.backend import NO_NUL, BackendDep
from muster_service.api.problems import reply_to
from muster_service.pages.rendering import STATIC, rendered
from muster_service.pages.signing_in import page_router
from muster_service.store import records

router = page_router()
static = APIRouter(include_in_schema=False)

Text = Annotated[str, Query(pattern=NO_NUL, max_length=1024)]
Cursor = Annotated[str, Query(pattern="^[0-9]{0,18}$")]
JobIds = Annotated[list[Annotated[str, Field(pattern=NO_NUL)]], Query(alias="job", default_factory=list)]


@router.get("/watch")
async def watch(caller: CurrentCaller, backend: BackendDep, job_ids: JobIds) -> Response:
    """Answer as a page of these jobs would, without its content. A page that has stopped changing polls this."""
    for job_id in job_ids[:2]:
        await backend.database.read(records.state_and_progress, await auth.readable_job(job_id, caller, backend))
    return rendered("base.html", caller=caller)


@static.get("/static/{name}")
async def static_file(name: str) -> Response:
    if name not in STATIC:
        raise HTTPException(404)
    text, media_type = STATIC[name]
    return Response(text, headers={"Cache-Control": "max-age=300"}, media_type=media_type)


async def not_found(request: Request, error: Exception) -> Response:
    if request.url.path.startswith("/v1"):
        return await reply_to(request, error)
    problem = Problem(title="Not Found", status=404, detail="There is no page at this address.")
    return rendered("problem.html", 404, problem=problem)
