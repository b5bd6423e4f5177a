"""Indexes the jobs of an earlier release, for search and the leaderboard."""

import asyncio
import logging

from muster_service.store import endings
from muster_service.store.database import Database, DatabaseUnavailable

_log = logging.getLogger(__name__)

_POLL_S = 10
_BETWEEN_BATCHES_S = 0.05


async def keep_indexing(database: Database) -> None:
    """It never ends, since in an upgrade the earlier release goes on ending jobs for a while."""
    while True:
        try:
            while await database.read(endings.any_to_index):
                await database.write(endings.index_earlier_jobs)
                await asyncio.sleep(_BETWEEN_BATCHES_S)
        except Exception as error:
            _log.error("Cannot index earlier jobs: %s", error, exc_info=not isinstance(error, DatabaseUnavailable))
        await asyncio.sleep(_POLL_S)
