"""What each owner has used, as `GET /v1/usage` reports it."""

from datetime import datetime

from muster.wire.base import Reply


class OwnerUsage(Reply):
    owner: str
    cpu_s: float = 0
    """The CPUs that the owner's jobs held, times the seconds for which they did. `gpu_s` is the same for GPUs."""
    gpu_s: float = 0
    stored_bytes: int = 0
    """Of artifacts, checkpoints and uploads, at the period's end."""


class Usage(Reply):
    since: datetime | None
    until: datetime | None
    owners: list[OwnerUsage]
