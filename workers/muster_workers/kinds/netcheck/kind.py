import statistics
import time
from typing import NamedTuple

import torch

from muster.wire.jobs import ErrorCode, JobError
from muster.wire.netcheck import Measurement, NetcheckParams, NetcheckResult
from muster_workers.kinds.base import Findings, Kind

# A rank is slow if the others typically wait for it both this long and for most of a call.
_NOTICEABLE_WAIT_S = 0.02
_FEWEST_CALLS_TO_JUDGE = 5


class _Timing(NamedTuple):
    seconds: float
    correct: bool


class Netcheck(Kind[NetcheckParams]):
    def run(self) -> Findings | None:
        params, group = self.params, self.context.group
        self.context.meter.expect(len(params.sizes) * params.iterations, "calls")
        by_rank = group.gather([self._time_all_reduce(size) for size in params.sizes])
        if group.rank != 0:
            return None
        by_size = [[timing.seconds for timing in timings] for timings in zip(*by_rank, strict=True)]
        wrong = [rank for rank, timings in enumerate(by_rank) if not all(each.correct for each in timings)]
        result = NetcheckResult(
            measurements=[self._measurement(*pair) for pair in zip(params.sizes, by_size, strict=True)],
            correct=not wrong,
            slow_ranks=slow_ranks(by_size) if params.iterations >= _FEWEST_CALLS_TO_JUDGE else [],
        )
        if wrong:
            message = f"all_reduce gave wrong sums on ranks {wrong}"
            return Findings(result, JobError(code=ErrorCode.CHECK_FAILED, message=message, rank=wrong[0]))
        return Findings(result)

    def _time_all_reduce(self, size: int) -> _Timing:
        group = self.context.group
        tensor = torch.empty(size // 4, device=group.device)
        expected = group.size * (group.size + 1) / 2
        total_s, correct = 0.0, True
        for call in range(-self.params.warmup, self.params.iterations):
            tensor.fill_(group.rank + 1)
            started = time.perf_counter()
            group.all_reduce(tensor)
            if call >= 0:
                total_s += time.perf_counter() - started
                self.context.meter.advance(1 if group.rank == 0 else 0)
            correct &= bool((tensor == expected).all())
        return _Timing(total_s / self.params.iterations, correct)

    def _measurement(self, size: int, seconds_by_rank: list[float]) -> Measurement:
        ranks, seconds = len(seconds_by_rank), max(seconds_by_rank)
        gb_per_s = size / seconds / 1e9
        return Measurement(
            op="all_reduce",
            bytes=size,
            seconds=seconds,
            algorithm_gb_per_s=gb_per_s,
            bus_gb_per_s=gb_per_s * 2 * (ranks - 1) / ranks,
        )


def slow_ranks(seconds_by_size: list[list[float]]) -> list[int]:
    """Ranks that arrive late at every size. A late rank spends the least time in the call: nobody delays it."""

    def keeps_others_waiting(rank: int, seconds: list[float]) -> bool:
        others = statistics.median(seconds[:rank] + seconds[rank + 1 :] or [0])
        return others - seconds[rank] > max(_NOTICEABLE_WAIT_S, others / 2)

    ranks = range(len(seconds_by_size[0]))
    return [rank for rank in ranks if all(keeps_others_waiting(rank, row) for row in seconds_by_size)]
