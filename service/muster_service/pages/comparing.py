"""The page that compares two evaluations."""

from typing import Annotated

from fastapi import HTTPException, Query, Response
from fastapi.responses import RedirectResponse

from muster_service.api import auth, comparing
from muster_service.api.auth import CurrentCaller, JobId, OtherJobId
from muster_service.api.backend import BackendDep
from muster_service.pages.rendering import rendered
from muster_service.pages.signing_in import page_router
from muster_service.pages.site import JobIds, Text
from muster_service.reports.comparison_report import comparison_report
from muster_service.store import records

router = page_router()

_MOST_FLIPS = 2000


@router.get("/compare")
async def compare_chosen(caller: CurrentCaller, backend: BackendDep, job_ids: JobIds) -> Response:
    """Lead to the comparison of the two jobs that a form has chosen. The older one is the baseline."""
    if len(chosen := set(job_ids)) != 2:
        raise HTTPException(422, f"Choose two jobs to compare; you have chosen {len(chosen)}")
    found = [
        await backend.database.read(records.get, await auth.readable_job(each, caller, backend)) for each in chosen
    ]
    a, b = sorted(found, key=lambda job: (job.created_at, job.id))
    return RedirectResponse(f"/jobs/{a.id}/compare/{b.id}", 303)


@router.get("/jobs/{id}/compare/{other}")
async def comparison_page(
    a: JobId,
    b: OtherJobId,
    caller: CurrentCaller,
    backend: BackendDep,
    metric: Text = "",
    limit: Annotated[int, Query(ge=1, le=_MOST_FLIPS)] = 50,
) -> Response:
    found = await comparing.compare_jobs(a, b, backend, limit)
    metric = metric if metric in found.metrics else found.main_metric or ""
    has_more = len(found.flipped) < min(found.right_only_in_a + found.right_only_in_b, _MOST_FLIPS)
    return rendered(
        "comparison.html",
        caller=caller,
        watched=[a, b],
        sides={
            side: await backend.database.read(records.get, each) for side, each in {"A": found.a, "B": found.b}.items()
        },
        comparison=found,
        metric=metric,
        blocks=list(comparison_report(found, metric)),
        more=has_more and min(4 * limit, _MOST_FLIPS),
    )
