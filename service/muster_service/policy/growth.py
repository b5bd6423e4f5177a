"""Decides whether an elastic job gains by restarting on more workers."""

from collections.abc import Collection

from muster_service.policy.running import Running

_SAVED_PER_RESTART = 2  # The margin is for the units in flight, and for work that does not scale.


class Growth:
    """A job waits twice as long before each growth as before the last, so its size settles."""

    def __init__(self, shortest_run_s: float) -> None:
        self._shortest_run_s = shortest_run_s
        self._counts: dict[str, int] = {}

    def keep_only(self, job_ids: Collection[str]) -> None:
        self._counts = {job_id: count for job_id, count in self._counts.items() if job_id in job_ids}

    def record(self, job_id: str) -> None:
        self._counts[job_id] = self._counts.get(job_id, 0) + 1

    def pays(self, running: Running, workers: int, now: float) -> bool:
        if running.pace is None or running.is_stopping or workers <= running.workers:
            return False
        remaining_s, restart_s, unsaved_s = running.pace
        settled_s = max(self._shortest_run_s, restart_s) * 2.0 ** self._counts.get(running.job.id, 0)
        saved_s = remaining_s - (remaining_s + unsaved_s) * running.workers / workers
        return now - running.started_at >= settled_s and saved_s > _SAVED_PER_RESTART * restart_s
