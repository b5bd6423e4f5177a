"""The FastAPI app, and the Ray Serve deployment that runs it."""

import asyncio
import gc
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI
from fastapi_offline import FastAPIOffline
from ray import serve

from muster_service.api import (
    access,
    auth,
    caching,
    checkpoints,
    comparing,
    deleting,
    events,
    jobs,
    metrics,
    openapi,
    outputs,
    retrying,
    samples,
    status,
    submitting,
    uploads,
    usage,
)
from muster_service.api.backend import Backend
from muster_service.api.problems import handle_errors
from muster_service.gangs import ray_internals
from muster_service.pages import comparing as comparison_pages
from muster_service.pages import jobs as job_pages
from muster_service.pages import listings, signing_in, site
from muster_service.pages import usage as usage_page
from muster_service.scheduler.actor import ON_THE_HEAD_NODE
from muster_service.scheduler.service_log import open_log
from muster_service.settings import Deployment
from muster_workers.base.memory import return_freed_memory, seldom_collecting

_THREADS = 40
# The number of new objects between garbage collections. At Python's default of 700, the collector walks the
# objects of every open long poll several times a second. Serve's proxy keeps the default, since its garbage holds
# whole replies.
_COLLECT_EVERY = 10_000

PAGES = (*(each.router for each in (signing_in, listings, job_pages, comparison_pages, usage_page, site)), site.static)
"""The chart's Ingress must route each of their paths."""


def create_app(deployment: Deployment) -> FastAPI:
    backend = Backend(deployment)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        # `to_thread` uses this pool. Starlette's own pool would scan every task, and so every long poll.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS, "api"))
        listening = asyncio.create_task(backend.scheduler.listen())
        yield
        listening.cancel()

    app = FastAPIOffline(  # which serves Swagger UI's own files, so that `/docs` needs no internet
        title="Muster",
        summary="Model analysis, dataset downloads and distributed evaluation, as jobs on Ray.",
        version=version("muster-jobs"),
        lifespan=lifespan,
        redoc_url=None,
        static_url="/docs/static",
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.backend = backend
    app.add_middleware(auth.Authenticate, backend=backend)
    app.add_middleware(caching.NoStore)
    handle_errors(app)
    app.add_exception_handler(404, site.not_found)
    include = partial(app.include_router, prefix="/v1", responses=openapi.PROBLEMS)
    of_jobs = (submitting, retrying, jobs, deleting, events, outputs, checkpoints, comparing, samples)
    for routes in (*of_jobs, uploads, status, usage):
        include(routes.router, dependencies=[Depends(auth.read_or_submit)])
    include(access.for_admins, dependencies=[Depends(auth.admin_only)])
    include(access.for_anybody)
    for router in (status.probes, metrics.router, *PAGES):
        app.include_router(router)
    app.openapi = cache(partial(openapi.document, app))  # type: ignore[method-assign]
    return app


class Api:
    """The Serve deployment. Each instance is one replica of the API."""

    def __init__(self, prepare: Callable[[], Deployment]) -> None:
        self._deployment = deployment = prepare()
        os.environ.update(deployment.environment)
        open_log(deployment.settings)
        gc.set_threshold(_COLLECT_EVERY)
        return_freed_memory()
        if not deployment.settings.ray_address:
            ray_internals.bind_replica_to_loopback()

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Return the app. `serve.ingress` documents this hook for an app that is built in the replica."""
        with seldom_collecting():
            return create_app(self._deployment)


def application(prepare: Callable[[], Deployment], replicas: int = 1) -> Any:
    """Return the Serve application. Each replica calls `prepare` as it starts, to get its settings."""
    as_deployment: Any = serve.deployment(
        name="api",
        num_replicas=replicas,
        ray_actor_options=ON_THE_HEAD_NODE,
        max_ongoing_requests=10_000,  # long polls count as ongoing, and would stall the API at the default of 5
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=1,
    )
    return as_deployment(serve.ingress()(Api)).bind(prepare)
