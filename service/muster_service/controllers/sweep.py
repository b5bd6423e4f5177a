"""Makes a sweep's jobs as their owner's caps allow, waits for them, and has them ranked."""

import asyncio
import hashlib
import json
from collections.abc import Iterable, Sequence

from muster.errors import BadRequest
from muster.wire.base import Params, suggestion
from muster.wire.jobs import ErrorCode, JobError, JobInfo, Progress, State
from muster.wire.kinds.sweep import Cell, Pattern, SweepParams, SweepResult, parsed
from muster.wire.requests import JobRequest
from muster.wire.uris import CHECKPOINTS
from muster_service.controllers.base import Controller
from muster_service.controllers.ranking import Ranking
from muster_service.controllers.sweep_requests import code_key, matching, unpacked_snapshots, within_sweep
from muster_service.gangs.sizing import choose_resources
from muster_service.reports.sweep_report import sweep_report
from muster_service.store import caps, controlled, records, sweeps
from muster_service.store.submissions import Submission, request_columns
from muster_workers.base.blocks import Block
from muster_workers.base.failures import BadInput
from muster_workers.base.messages import Outcome
from muster_workers.storage import Storage, checkpoints, open_storage

_ADDED_AT_ONCE = 16
_SHORTEST_PAUSE_S = 0.2


class Sweep(Controller):
    async def run(self) -> Outcome:
        params, seq = self.request.params, self.job["seq"]
        assert isinstance(params, SweepParams)
        storage = await asyncio.to_thread(open_storage, self.context.settings.store)
        matches = {field: await self._matches(pattern, storage) for field, pattern in params.patterns.items()}
        cells = await asyncio.to_thread(_with_requests, params, matches)
        await self._make_and_await(cells)
        ranking = Ranking(self.database, storage, params.metric)
        for start in range(0, len(cells), _ADDED_AT_ONCE):
            positions = range(start, min(start + _ADDED_AT_ONCE, len(cells)))
            for position, job in zip(positions, await self.database.read(sweeps.children, seq, positions), strict=True):
                await ranking.add(job, cells[position][0].values)
        result = await ranking.result()
        return Outcome(result.model_dump(mode="json"), error=_error_of(result))

    @staticmethod
    def report(job: JobInfo) -> Iterable[Block]:
        return sweep_report(SweepResult.model_validate(job.result), job.params["matrix"])

    async def _matches(self, pattern: Pattern, storage: Storage) -> list[str]:
        """Return the URIs that the pattern stands for. Its job has ended, so they are the same after a restart."""
        while await self.database.read(records.any_is_stopping, [pattern.job_id]):
            await asyncio.sleep(_SHORTEST_PAUSE_S)
        names = list(await self.database.read(records.artifacts_of, pattern.job_id))
        found = matching(pattern.glob, names)
        if not found and pattern.glob.startswith(CHECKPOINTS):
            saved = await asyncio.to_thread(checkpoints.checkpoints_of, storage, pattern.job_id)
            names += (own := [CHECKPOINTS + name for name in saved])
            found = matching(pattern.glob, own) or matching(pattern.glob.removesuffix(checkpoints.SUFFIX), own)
        if not found:
            raise BadInput(f"{pattern.glob} matches no file of job {pattern.job_id}{suggestion(pattern.glob, names)}")
        return [pattern.prefix + name for name in found]

    async def _make_and_await(self, cells: Sequence[tuple[Cell, JobRequest[Params]]]) -> None:
        snapshots = unpacked_snapshots(await self.database.read(sweeps.code_of, self.job["seq"]))
        shown, reason = None, None
        while True:
            self.changed.clear()
            made, ended = await self.database.read(sweeps.counts, self.job["seq"])
            reason = await self._make_some(cells, made, snapshots) if made < len(cells) else None
            if shown != (ended, reason):
                progress = Progress(done=ended, total=len(cells), unit="jobs")
                await self.database.write(controlled.show, self.job["id"], progress, reason)
                shown = ended, reason
            if ended == len(cells):
                return
            if reason or made == len(cells):
                await asyncio.sleep(_SHORTEST_PAUSE_S)
                await self.changed.wait()

    async def _make_some(
        self, cells: Sequence[tuple[Cell, JobRequest[Params]]], first: int, snapshots: dict[str, bytes]
    ) -> str | None:
        """Make the next few jobs. Return why the sweep has to wait, if it does."""
        limits, nodes = await self.database.read(caps.get, self.job["owner"]), self.context.nodes()

        def child(position: int) -> sweeps.Child:
            cell, own = cells[position]
            request = within_sweep(self.request, cell, own)
            submission = Submission(
                request,
                request_columns(request),
                choose_resources(request, nodes, limits),
                self.job["owner"],
                self.job["confined"],
                code=snapshots.get(code_key(request.params)),
                parent=self.job["id"],
            )
            digest = hashlib.sha256(json.dumps(cell.request, sort_keys=True).encode()).hexdigest()
            return sweeps.Child(position, digest, submission)

        try:
            children = await asyncio.to_thread(list, map(child, range(first, min(first + _ADDED_AT_ONCE, len(cells)))))
        except BadRequest as refusal:  # A cap was lowered after the submit.
            return f"waiting, since its next job would be refused. {refusal}"
        added, reason = await self.database.write(sweeps.add, self.job, children)
        if added:
            self.context.announce()
        return reason


def _with_requests(params: SweepParams, matches: dict[str, list[str]]) -> list[tuple[Cell, JobRequest[Params]]]:
    try:
        requests = map(parsed, params.cells(matches)) if matches else params.requests
        return list(zip(params.cells(matches), requests, strict=True))
    except ValueError as error:
        raise BadInput(f"With what its patterns match, {error}") from None


def _error_of(result: SweepResult) -> JobError | None:
    if any(row.state == State.SUCCEEDED for row in result.rows):
        return None
    first = f"Job {result.best.job} " + (f"failed: {result.best.error}" if result.best.error else "was cancelled")
    return JobError(
        code=ErrorCode.TOO_MANY_FAILURES, message=f"None of its {len(result.rows):,} jobs succeeded. {first}"
    )
