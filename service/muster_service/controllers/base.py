"""What a kind implements if it runs inside the service, without a gang."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from muster.wire.base import Params
from muster.wire.jobs import JobInfo
from muster.wire.requests import JobRequest
from muster_service.policy.packing import Node
from muster_service.settings import Settings
from muster_service.store.database import Database
from muster_workers.base.blocks import Block
from muster_workers.base.messages import Outcome


@dataclass(frozen=True)
class ControllerContext:
    database: Database
    settings: Settings
    nodes: Callable[[], Sequence[Node]]
    """Gives those that the cluster has, or may get."""
    announce: Callable[[], None]
    """Tells the scheduler that jobs were added or have ended."""


class Controller(ABC):
    """One job. `run` may be stopped at any point and begun again, also by two schedulers at once."""

    def __init__(
        self, job: Mapping[str, Any], request: JobRequest[Params], context: ControllerContext, changed: asyncio.Event
    ) -> None:
        """`job` is its row. `changed` is set whenever another job may have ended, and at least once a second."""
        self.job = job
        self.request = request
        self.context = context
        self.database = context.database
        self.changed = changed

    @abstractmethod
    async def run(self) -> Outcome:
        """Return the result and the error. Raise `BadInput` for the user's mistakes."""

    @staticmethod
    @abstractmethod
    def report(job: JobInfo) -> Iterable[Block]:
        """Return the report of a job that has a result."""
