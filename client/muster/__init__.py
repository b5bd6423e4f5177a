"""The Muster SDK: submit jobs, wait for them, and fetch what they made."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from muster.errors import (
    BadRequest,
    Conflict,
    CorruptArtifact,
    Forbidden,
    JobCancelled,
    JobFailed,
    MusterError,
    NotFound,
    OverCap,
    RequestError,
    Unauthorized,
    Unavailable,
    WaitTimeout,
)

if TYPE_CHECKING:
    from muster._async import AsyncClient, AsyncJob
    from muster._client import Client
    from muster._job import Job
    from muster._local import local
    from muster.wire.jobs import JobInfo, State

# Imported on first use, so that neither `muster --help` nor a rank pays for httpx and every kind's types.
_HOMES = {"AsyncClient": "_async", "AsyncJob": "_async", "Client": "_client", "Job": "_job", "local": "_local"}
_HOMES |= dict.fromkeys(["JobInfo", "State"], "wire.jobs")

__all__ = [
    "AsyncClient",
    "AsyncJob",
    "BadRequest",
    "Client",
    "Conflict",
    "CorruptArtifact",
    "Forbidden",
    "Job",
    "JobCancelled",
    "JobFailed",
    "JobInfo",
    "MusterError",
    "NotFound",
    "OverCap",
    "RequestError",
    "State",
    "Unauthorized",
    "Unavailable",
    "WaitTimeout",
    "local",
]

if not TYPE_CHECKING:  # or a checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'muster' has no attribute {name!r}")
        return getattr(import_module(f"muster.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
