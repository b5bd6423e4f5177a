"""Tokens, their owners, and what each may do."""

import hashlib
import os
import socket
from contextlib import suppress
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from muster.wire.base import Line, Reply, Request

ADMIN = "admin"
"""The owner of `MUSTER_TOKEN`'s jobs."""

OWNER_PATTERN = r"^[a-z0-9][a-z0-9_.@-]{0,62}$"  # it names a folder, also where case is ignored

Owner = Annotated[str, Field(pattern=OWNER_PATTERN)]


class Scope(StrEnum):
    READ = "read"
    SUBMIT = "submit"
    CODE = "code"
    ADMIN = "admin"


class TokenRequest(Request):
    owner: Owner
    """A person or a team. Tokens with the same owner share jobs, uploads and caps."""
    scopes: list[Scope] = Field([Scope.READ, Scope.SUBMIT], min_length=1, max_length=16)
    name: Line | None = None
    """What the token is for."""

    @model_validator(mode="after")
    def _leaves_the_operators_jobs_alone(self) -> Self:
        if self.owner == ADMIN and Scope.ADMIN not in self.scopes:
            raise ValueError(f"the owner {ADMIN!r} has MUSTER_TOKEN's jobs, so its tokens need the admin scope")
        return self


class TokenInfo(Reply):
    id: str
    owner: str
    scopes: list[str]
    name: str | None
    created_at: datetime
    revoked_at: datetime | None


class NewToken(TokenInfo):
    secret: str = Field(repr=False)
    """The bearer token. It is not stored, and never shown again."""


class TokenPage(Reply):
    tokens: list[TokenInfo]


class SignInLink(Reply):
    path: str = Field(repr=False)
    """Opened once, after the service's URL, it signs a browser in with the rights of the token that asked for it."""
    expires_at: datetime


class CapsRequest(Request):
    """An owner's caps, where null means the default. What is left out stays with `PATCH`, and is lifted with `PUT`."""

    cpus: float | None = Field(None, ge=0, le=10**9)
    gpus: int | None = Field(None, ge=0, le=10**9)
    memory_gb: float | None = Field(None, ge=0, le=10**9)
    """Of what the owner's running jobs reserve with `memory_gb_per_worker`."""
    queued_jobs: int | None = Field(None, ge=0, le=10**9)
    weight: float | None = Field(None, ge=0.001, le=10**6)
    """The owner's fair share of a busy cluster, relative to other owners' weights. It is 1 by default."""
    max_priority: int | None = Field(None, ge=-(10**9), le=10**9)
    """The most that a priority counts against other owners' jobs. By default that is 0, and any for an admin."""


class Caps(Reply):
    owner: str
    cpus: float | None = None
    """Over all the owner's running jobs, as are `gpus` and `memory_gb`."""
    gpus: int | None = None
    memory_gb: float | None = None
    queued_jobs: int | None = None
    weight: float | None = None
    """Null means 1."""
    max_priority: int | None = None
    """Null means 0, and for an admin's jobs no limit."""


class CapsPage(Reply):
    caps: list[Caps]


class Identity(Reply):
    """Who the caller's token is, and what it may do."""

    owner: str
    scopes: list[str]
    caps: Caps
    paths: list[str] | None
    """The folders, S3 prefixes and private hub repositories that its jobs may use, or null for all."""
    file_system_id: str | None
    """Tells a client whether ranks see the same files as it does. Null on a cluster."""


def file_system_id() -> str:
    """Return an id that two processes share only if they see the same files. A loopback URL may be forwarded."""
    facts = [socket.gethostname()]
    with suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/mnt")]  # noqa: PTH115
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
