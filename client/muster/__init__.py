"""The Muster SDK: submit jobs, wait for them, and fetch what they made."""

from muster._client import Client
from muster._job import Job
from muster._local import local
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

__all__ = [
    "BadRequest",
    "Client",
    "Conflict",
    "CorruptArtifact",
    "Forbidden",
    "Job",
    "JobCancelled",
    "JobFailed",
    "MusterError",
    "NotFound",
    "OverCap",
    "RequestError",
    "Unauthorized",
    "Unavailable",
    "WaitTimeout",
    "local",
]
