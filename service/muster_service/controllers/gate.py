"""Compares a candidate with a baseline, and fails if it is worse."""

import asyncio
from collections.abc import Iterable

from muster.errors import MusterError
from muster.wire.jobs import ErrorCode, JobError, JobInfo
from muster.wire.kinds.gate import GateParams, GateResult
from muster_service.controllers.base import Controller
from muster_service.reports import evaluations
from muster_service.reports.comparison_report import gate_report
from muster_workers.base.blocks import Block
from muster_workers.base.failures import BadInput
from muster_workers.base.messages import Outcome
from muster_workers.storage import open_storage

_FLIPS = 20


class Gate(Controller):
    async def run(self) -> Outcome:
        params = self.request.params
        assert isinstance(params, GateParams)
        a, b = [await self.database.read(evaluations.find, job_id) for job_id in self.request.sources()]
        storage = await asyncio.to_thread(open_storage, self.context.settings.store)
        comparison = await evaluations.compare(storage, a, b, _FLIPS)
        metric = params.metric or comparison.main_metric or ""
        try:
            verdict = comparison.verdict(metric, margin=params.margin, require_no_worse=params.require_no_worse)
        except MusterError as error:
            raise BadInput(str(error)) from None
        message = f"{verdict.metric}: {verdict.reason}, where A is job {comparison.a} and B is job {comparison.b}"
        failure = None if verdict.passed else JobError(code=ErrorCode.CHECK_FAILED, message=message)
        return Outcome(GateResult(verdict=verdict, comparison=comparison).model_dump(mode="json"), error=failure)

    @staticmethod
    def report(job: JobInfo) -> Iterable[Block]:
        return gate_report(GateResult.model_validate(job.result))
