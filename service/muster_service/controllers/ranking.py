"""Ranks a sweep's ended jobs, and finds those that cannot be told from the best."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from muster.errors import BadRequest
from muster.wire.base import suggestion
from muster.wire.fields import field_at, leaves
from muster.wire.jobs import JobInfo, State
from muster.wire.kinds import runs_a_program
from muster.wire.kinds.sweep import SweepResult, SweepRow
from muster.wire.metrics import direction_of, main_metric, unknown_direction, with_direction
from muster.wire.specs import Direction
from muster.wire.tasks import find_task
from muster_service.reports import evaluations
from muster_service.store import saved_files
from muster_service.store.database import Database
from muster_workers.data.curves import last_values_at
from muster_workers.storage import Storage

LEVEL = 0.05
_MOST_NUMBERS = 100
_LONGEST_ERROR = 500


class Ranking:
    def __init__(self, database: Database, storage: Storage, metric: str | None) -> None:
        self._database = database
        self._storage = storage
        self._metric, self._better = with_direction(metric or "")
        self._rows: list[SweepRow] = []
        self._data: dict[str, tuple[str, object]] = {}
        """For each evaluation, what must be equal for two values to mean the same."""
        self._versions: dict[str, set[str]] = defaultdict(set)
        """The hashes of each program's code. A retry of the sweep runs the code as it is by then."""

    async def add(self, job: JobInfo, values: Mapping[str, Any]) -> None:
        result, error = job.result or {}, job.error and f"{job.error.code}: {job.error.message:.{_LONGEST_ERROR}}"
        row = SweepRow(job=job.id, values=dict(values), state=job.state, error=error)
        if job.kind == "evaluate" and result:
            task, stated = find_task(job.params["task"]), result.get("directions", {})
            row.metrics, row.intervals = result["metrics"], result["intervals"]
            self._metric = self._metric or main_metric(row.metrics, task, stated) or ""
            self._better = self._better or direction_of(self._metric, task, stated)
            other = task.metrics[self._metric].needs_equal if task and self._metric in task.metrics else None
            self._data[job.id] = result["provenance"]["data_sha256"], row.metrics.get(other or "")
        elif result:
            row.metrics = await self._numbers_of(job)
            self._better = self._better or direction_of(self._metric)
        if version := result.get("code_sha256") or field_at(result, "provenance.code_sha256"):
            self._versions[str([job.params.get(name) for name in ("code", "entrypoint", "model")])].add(version)
        self._rows.append(SweepRow.model_validate(dict(row)))

    async def result(self) -> SweepResult:
        metric, rows = self._metric, self._rows
        ranked = [row for row in rows if row.state == State.SUCCEEDED and row.metrics.get(metric) is not None]
        better = self._better if ranked else None
        rows = sorted(rows, key=lambda row: (row.state != State.SUCCEEDED, *_cost(row.metrics.get(metric), better)))
        if better and rows[0].job in self._data:
            await self._find_ties(rows[: len(ranked)], metric)
        warnings = list(self._warnings(rows, rows[: len(ranked)]))
        return SweepResult(metric=metric or None, better=better, rows=rows, best=rows[0], warnings=warnings)

    async def _find_ties(self, rows: list[SweepRow], metric: str) -> None:
        rows[0].tied_with_best = True
        for row in (each for each in rows[1:] if self._data.get(each.job) == self._data[rows[0].job]):
            with suppress(BadRequest):  # The two have different tasks, or too many samples.
                best, own = [await self._database.read(evaluations.find, each.job) for each in (rows[0], row)]
                if (p_value := await evaluations.p_value(self._storage, best, own, metric)) is not None:
                    row.p_value = corrected(p_value, len(rows))
                    row.tied_with_best = row.p_value > LEVEL

    async def _numbers_of(self, job: JobInfo) -> dict[str, int | float | None]:
        """Return the result's field that `metric` names; of a program, also what it logged last and rank 0 returned."""
        found: dict[str, Any] = {}
        if runs_a_program(job.kind):
            if stored := await self._database.read(saved_files.curves_of, job.id):
                found |= await asyncio.to_thread(last_values_at, self._storage, stored)
            if isinstance(returned := field_at(job.result, "returns.0"), dict):
                found |= leaves(returned)
        numbers = {name: value for name, value in found.items() if isinstance(value, int | float)}
        wanted = {}
        if self._metric and isinstance(
            value := numbers.get(self._metric, field_at(job.result, self._metric)), int | float
        ):
            wanted = {self._metric: value}
        shown = wanted | dict(list(numbers.items())[:_MOST_NUMBERS])
        return {name: value if math.isfinite(value) else None for name, value in shown.items()}

    def _warnings(self, rows: list[SweepRow], ranked: list[SweepRow]) -> Iterator[str]:
        metric, succeeded = self._metric, [row for row in rows if row.state == State.SUCCEEDED]
        if succeeded and len(succeeded) < len(rows):
            yield f"{len(rows) - len(succeeded):,} of the {len(rows):,} jobs did not succeed; a retry runs only those"
        if any(len(versions) > 1 for versions in self._versions.values()):
            yield "The jobs ran different versions of the code. To run them all on one, submit the sweep anew"
        if not metric:
            return
        if succeeded and not any(metric in row.metrics for row in succeeded):
            yield f"The rows are not ranked, since none has {metric!r}{suggestion(metric, succeeded[0].metrics)}"
        elif ranked and not self._better:
            yield f"The rows are not ranked, since {unknown_direction(metric)}"
        elif len(ranked) < len(succeeded):
            yield f"`{metric}` is undefined in {len(succeeded) - len(ranked):,} of the jobs"
        if len({self._data[row.job] for row in ranked if row.job in self._data}) > 1:
            yield "The jobs did not all score the same samples or tokens, which may explain their order"
        elif self._better and any(row.job in self._data and row.tied_with_best is None for row in ranked):
            yield f"`{metric}` cannot be compared sample by sample, so only the intervals show how sure the order is"


def corrected(p_value: float, rows: int) -> float:
    """Correct as Bonferroni does, for all pairs and not only those with the best, since the data chose the best."""
    return min(p_value * math.comb(rows, 2), 1)


def _cost(value: float | None, better: Direction | None) -> tuple[bool, float]:
    if value is None or better is None:
        return better is not None, 0
    return False, value if better == "lower" else -value
