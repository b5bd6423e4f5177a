"""The routes that compare two evaluations, and that rank many."""

from typing import Annotated

from fastapi import APIRouter, Query

from muster.wire.comparisons import Comparison
from muster.wire.leaderboard import Leaderboard
from muster_service.api.auth import JobId, OtherJobId
from muster_service.api.backend import NO_NUL, BackendDep
from muster_service.api.filters import Cursor, FiltersDep
from muster_service.reports import evaluations
from muster_service.store import leaderboard

router = APIRouter()

_METRIC_HELP = "Perhaps with `:higher` or `:lower` after it. By default, each job's main metric."


@router.get("/jobs/{id}/compare/{other}")
async def compare_jobs(
    a: JobId, b: OtherJobId, backend: BackendDep, limit: Annotated[int, Query(ge=0, le=10_000)] = 100
) -> Comparison:
    """Compare `other` with this evaluation on the same samples, and list up to `limit` samples that flipped.

    A sweep stands for its best job.
    """
    first, second = [await backend.database.read(evaluations.find, job_id) for job_id in (a, b)]
    return await evaluations.compare(backend.storage, first, second, limit)


@router.get("/leaderboard")
async def get_leaderboard(
    backend: BackendDep,
    filters: FiltersDep,
    metric: Annotated[str | None, Query(max_length=300, pattern=NO_NUL, description=_METRIC_HELP)] = None,
    limit: Annotated[int, Query(ge=1, le=1000, description="The most rows of each table.")] = 20,
    cursor: Cursor = None,
) -> Leaderboard:
    """Rank ended evaluations, in a table for each task, `data_sha256` and way of scoring. A page has ten tables."""
    return await backend.database.read(leaderboard.page, filters, metric, limit, int(cursor) if cursor else None)
