"""Adds up the ranks' progress, and estimates the speed and the remaining time."""

import time
from collections import deque

from muster.wire.jobs import Progress
from muster_service.gangs.throughput_history import ThroughputHistory
from muster_workers.base.meter import Reading

_WINDOW_S = 10
_SHORTEST_WINDOW_S = 0.2


class Throughput:
    def __init__(self) -> None:
        self._by_rank: dict[int, Reading] = {}
        self.history = ThroughputHistory()
        self.first_work_at: float | None = None
        """When a rank was first seen to have done some work of its own."""
        self._recent: deque[tuple[float, Reading]] = deque()

    def record(self, rank: int, reading: Reading) -> None:
        if self.first_work_at is None and (reading.done > reading.skipped or reading.bytes):
            self.first_work_at = time.monotonic()
        self._by_rank[rank] = reading

    def progress(self, now: float) -> Progress:
        """Return the job's progress. Its speeds cover about ten seconds, and are sampled by the calls to this."""
        readings = [self._by_rank[rank] for rank in sorted(self._by_rank)]
        readings = [each for each in readings if each.is_for_all][:1] or readings
        if not (known := next((each for each in readings if each.total is not None), None)):
            return Progress(done=sum(each.done for each in readings))
        latest = known._replace(
            done=sum(each.done for each in readings),
            skipped=sum(each.skipped for each in readings),
            bytes=sum(each.bytes for each in readings),
            bytes_due=sum(each.bytes_due for each in readings),
        )
        self.history.record(now, latest)
        self._recent.append((now, latest))
        while len(self._recent) > 2 and self._recent[1][0] <= now - _WINDOW_S:
            self._recent.popleft()
        then, earlier = self._recent[0]
        progress = Progress(done=latest.done, total=latest.total, unit=latest.unit, bytes=latest.bytes or None)
        if now - then < _SHORTEST_WINDOW_S:
            return progress
        progress.per_s = ((latest.done - latest.skipped) - (earlier.done - earlier.skipped)) / (now - then)
        progress.bytes_per_s = (latest.bytes - earlier.bytes) / (now - then) if latest.bytes else None
        if latest.bytes_due > 0:  # a count of files says little when they are few and large
            progress.remaining_s = latest.bytes_due / progress.bytes_per_s if progress.bytes_per_s else None
        elif progress.per_s > 0:
            progress.remaining_s = ((latest.total or 0) - latest.done) / progress.per_s
        return progress
