"""Turns every error into an RFC 9457 reply."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from muster.errors import MusterError, RequestError, Unavailable
from muster.wire.problems import Problem, explain
from muster_service.store.database import DatabaseUnavailable
from muster_service.store.errors import NoSuchJob, WrongState
from muster_workers.failures import StorageFailed

_log = logging.getLogger(__name__)

_STATUSES = {NoSuchJob: 404, WrongState: 409, DatabaseUnavailable: 503, StorageFailed: 503, Unavailable: 503}


def problem_response(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    return _response(Problem(title=HTTPStatus(status).phrase, status=status, detail=detail), headers)


def handle_errors(app: FastAPI) -> None:
    for kind in (MusterError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _reply_to)


async def _reply_to(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return _response(error.problem)
    if isinstance(error, HTTPException):
        return problem_response(error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        errors = [{**each, "loc": each["loc"][1:]} for each in error.errors()]  # less "query" or "path"
        return _response(Problem.invalid(explain(errors, None)))
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return problem_response(status, str(error), {"Retry-After": "1"} if status == 503 else None)
    _log.error("%s %s failed", request.method, request.url.path, exc_info=error)
    return problem_response(500, "Muster hit a bug; the service's log has the traceback")


def _response(problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    return Response(problem.model_dump_json(), problem.status, headers, "application/problem+json")
