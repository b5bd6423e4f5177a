"""Turns every error into an RFC 9457 reply."""

import logging
import traceback
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from muster.errors import MusterError, RequestError, Unavailable
from muster.wire.problems import Problem, explain
from muster.wire.redaction import redact
from muster_service.store import expiry
from muster_service.store.database import DatabaseUnavailable
from muster_service.store.errors import Absent, NoSuchJob, QueueFull, WrongState
from muster_workers.base.failures import StorageFailed
from muster_workers.storage.base import Missing, StoreFull

_log = logging.getLogger(__name__)

_STATUSES = {
    ClientDisconnect: 400,
    Absent: 404,
    WrongState: 409,
    QueueFull: 429,
    DatabaseUnavailable: 503,
    Missing: 410,
    StoreFull: 507,
    StorageFailed: 503,
    Unavailable: 503,
}


def _problem_response(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    return _response(Problem(title=HTTPStatus(status).phrase, status=status, detail=redact(detail)), headers)


def handle_errors(app: FastAPI) -> None:
    for kind in (MusterError, ClientDisconnect, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, reply_to)


async def reply_to(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return _response(error.problem)
    if isinstance(error, HTTPException):
        return _problem_response(error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        errors = [{**each, "loc": each["loc"][1:]} for each in error.errors()]  # drop the leading "query" or "path"
        return _response(Problem.invalid(explain(errors, None)))
    if isinstance(error, NoSuchJob) and (caller := request.scope.get("user")):
        with suppress(DatabaseUnavailable):
            if why := await request.app.state.backend.database.read(expiry.why_gone, error.job_id, caller.reader):
                return _problem_response(404, f"{error}. {why}")
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return _problem_response(status, str(error), {"Retry-After": "1"} if status in (429, 503) else None)
    _log.error(redact(f"{request.method} {request.url.path} failed\n{''.join(traceback.format_exception(error))}"))
    return _problem_response(500, "Muster hit a bug; the service's log has the traceback")


def _response(problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    return Response(problem.model_dump_json(), problem.status, headers, "application/problem+json")
