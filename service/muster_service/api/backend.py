"""What the routes work with."""

from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from muster_service.api.link import SchedulerLink
from muster_service.file_server import FileLinks
from muster_service.settings import Settings
from muster_service.store.database import Database
from muster_workers.storage import Storage


@dataclass(frozen=True)
class Backend:
    database: Database
    storage: Storage
    scheduler: SchedulerLink
    settings: Settings
    file_links: FileLinks | None
    admin_token: str = field(repr=False)


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


Uses = Annotated[Backend, Depends(_backend)]

NO_NUL = r"^[^\x00]*$"  # which PostgreSQL cannot even compare with
