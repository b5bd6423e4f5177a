"""A job that this scheduler has given a gang, from before its claim until its attempt has ended."""

import asyncio
import logging
import time

from muster_service.gangs.gang import Gang
from muster_service.policy.running import Running
from muster_service.scheduler.assignments import grace_s_of
from muster_service.scheduler.attempt import Attempt, AttemptContext
from muster_service.store import attempts
from muster_service.store.attempts import Interruption
from muster_service.store.counters import Cause
from muster_service.store.database import retry_until_available
from muster_service.store.queue import Queued
from muster_workers.base import logs

_log = logging.getLogger(__name__)


class Launch:
    def __init__(self, job: Queued, gang: Gang) -> None:
        self.job = job
        self.gang = gang
        self.grace_s = 0.0
        self._launched_at = time.monotonic()
        self._interrupted: asyncio.Future[Interruption] = asyncio.get_running_loop().create_future()
        self._attempt: Attempt | None = None

    @property
    def is_interrupted(self) -> bool:
        return self._interrupted.done()

    @property
    def could_grow(self) -> bool:
        return self.gang.placement.shape.workers < self.job.shape.workers

    def as_running(self) -> Running:
        attempt = self._attempt
        is_stopping = self.is_interrupted or bool(attempt and attempt.is_stopping)
        pace = attempt.pace(self._launched_at) if attempt and self.could_grow else None
        return Running(self.job, self.gang.placement, self._launched_at, is_stopping, pace)

    def interrupt(self, interruption: Interruption) -> None:
        """Stop the attempt and requeue its job."""
        if not self.is_interrupted:
            self._interrupted.set_result(interruption)

    def resize(self, workers: int) -> None:
        """Requeue the job for a gang of this size, or with none for a job of higher priority."""
        now = self.gang.placement.shape.workers
        if not workers:
            self.interrupt(Interruption(Cause.PREEMPTED, "A job of higher priority has preempted it"))
        elif workers < now:
            message = f"It shrinks from {now} workers to {workers}, for a job of higher priority"
            self.interrupt(Interruption(Cause.RESIZED, message))
        else:
            self.interrupt(Interruption(Cause.RESIZED, f"It grows from {now} to {workers} workers"))

    async def run(self, scheduler: str, context: AttemptContext) -> None:
        """Claim and run the job once its whole gang has room, so that waiting for room costs no attempt."""
        gang, warm = self.gang, bool(self.gang.members)
        try:
            if not await gang.get_ready() or self.is_interrupted:
                gang.kill()
            elif claim := await retry_until_available(
                context.database.write,
                attempts.claim,
                self.job.id,
                scheduler,
                context.settings.lease_s,
                gang=gang.id,
                warm=warm,
                workers=gang.placement.shape.workers,
            ):
                with logs.about(kind=claim.request["kind"], attempt=claim.fence.attempt):
                    self.grace_s = grace_s_of(claim)
                    _log.info("Starting on %s, which is %s", gang.id, "warm" if warm else "new")
                    self._attempt = Attempt(claim, self.job.title, gang, context)
                    await self._attempt.run(self._interrupted)
        except Exception:
            _log.exception("The attempt broke off")  # `recover` will requeue it
            gang.kill()
