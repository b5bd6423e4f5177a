"""The `download` kind: plans the shards, fetches them, and publishes the dataset."""

import os
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import closing

from yarl import URL

from muster.wire.jobs import ErrorCode, JobError
from muster.wire.kinds.download import DownloadParams, DownloadResult
from muster_workers.base.memory import seldom_collecting
from muster_workers.data import shards
from muster_workers.interfaces.kind import JobOutput
from muster_workers.interfaces.plans import PlannedKind
from muster_workers.kinds.download.listings import hub_access
from muster_workers.kinds.download.output import Output
from muster_workers.kinds.download.planning import DownloadPlan, plan_download
from muster_workers.kinds.download.recheck import RESIZED_WARNING
from muster_workers.kinds.download.report import report
from muster_workers.kinds.download.rows import RowFetcher
from muster_workers.kinds.download.shard_store import Shard
from muster_workers.kinds.download.shard_work import ShardWork
from muster_workers.net.credentials import HostHeaders
from muster_workers.net.errors import NOT_TRIED
from muster_workers.net.fetcher import Politeness

_DNS_LOOKUPS_ON_A_NODE = 16
_FEWEST_DNS_LOOKUPS = 4


class Download(PlannedKind[DownloadParams, DownloadPlan]):
    plan_type = DownloadPlan

    def plan(self) -> DownloadPlan:
        # The manifest may need the job's headers too.
        self.context.inputs.politeness = Politeness(headers=HostHeaders(self.params.headers))
        earlier = self.plan_of_earlier_job() if self.params.is_from_hub else None  # a branch may have moved since
        return plan_download(self.params, self.context.inputs, self.cut, earlier.revision if earlier else None)

    def run(self) -> JobOutput | None:
        params, context, plan = self.params, self.context, self.agreed_plan()
        is_rank_0 = context.group.rank == 0
        context.supersede()
        output = Output(params.output, plan.fingerprint(params), context) if params.output else None
        if output:
            output.check()
        fetcher = RowFetcher(
            params, context, context.inputs.open_fetcher(self._politeness()), is_listing=plan.is_listing
        )
        started = time.monotonic()
        with closing(fetcher), seldom_collecting():
            written = ShardWork(params, context, plan, self.rows_of, fetcher).run()
        seconds = time.monotonic() - started
        job_output = None
        if is_rank_0:
            self._publish(plan, written)
            result = self._result(plan, written)
            error = self._too_many_failures(result, written) or (output.claim() if output else None)
            result.dataset = output.uri if output and not error else result.dataset
            job_output = JobOutput(result, error, report(result, written, seconds, params.format, context))
        if output and context.group.broadcast(job_output is not None and not job_output.error):
            output.fill(context.artifacts)
        return job_output

    def _politeness(self) -> Politeness:
        params, hub, headers = self.params, None, self.params.headers
        if params.is_from_hub:
            hub, for_hub = hub_access()
            headers = {URL(hub).host_port_subcomponent or "": for_hub} | headers
        on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", self.context.group.size))
        return Politeness(
            connections=params.connections,
            dns_lookups=params.dns_lookups or max(_DNS_LOOKUPS_ON_A_NODE // on_this_node, _FEWEST_DNS_LOOKUPS),
            per_host_rps=params.per_host_rps,
            timeout_s=params.request_timeout_s,
            headers=HostHeaders(headers),
            # A repository is named in order to be fetched, and its hub's rules are for search engines.
            opt_out_tags=frozenset(() if hub else map(str.lower, params.opt_out_tags)),
            robots_txt=params.robots_txt and not hub,
            own_endpoint=hub,
        )

    def _publish(self, plan: DownloadPlan, written: Mapping[int, Shard]) -> None:
        entries = []
        for number, shard in written.items():
            counts, artifacts = shard.partial, shard.artifacts
            self.context.artifacts |= artifacts
            name = shards.shard_name(number)
            files = [
                shards.FileEntry(name=each, size=artifacts[each].size, sha256=artifacts[each].sha256)
                for each in (f"{name}.tar", f"{name}.parquet")
                if each in artifacts
            ]
            entries.append(
                shards.ShardEntry(
                    name=name, rows=counts.rows, succeeded=counts.succeeded, bytes=counts.bytes, files=files
                )
            )
        index = shards.DatasetIndex(
            muster_format_version=1,
            format=self.params.format,
            fingerprint=plan.fingerprint(self.params),
            revision=plan.revision,
            columns=plan.columns,
            rows=plan.rows,
            succeeded=sum(entry.succeeded for entry in entries),
            bytes=sum(entry.bytes for entry in entries),
            shards=entries,
        )
        self.context.save_artifact(shards.INDEX, index.model_dump_json(indent=1).encode())

    def _result(self, plan: DownloadPlan, written: Mapping[int, Shard]) -> DownloadResult:
        errors = Counter[str]()
        for shard in written.values():
            errors.update(shard.partial.errors)
        del errors[NOT_TRIED]
        succeeded = sum(shard.partial.succeeded for shard in written.values())
        kept_old = any(each.partial.succeeded and not each.partial.is_checked for each in written.values())
        return DownloadResult(
            rows=plan.rows,
            succeeded=succeeded,
            failed=errors.total(),
            not_tried=plan.rows - succeeded - errors.total(),
            bytes=sum(shard.partial.bytes for shard in written.values()),
            shards=len(written),
            errors=dict(errors.most_common()),
            dataset=f"job://{self.context.assignment.job_id}",
            revision=plan.revision,
            warnings=[*plan.warnings, RESIZED_WARNING] if kept_old and self.params.resize else plan.warnings,
        )

    def _too_many_failures(self, result: DownloadResult, written: Mapping[int, Shard]) -> JobError | None:
        if not result.not_tried and result.failed / result.rows <= self.params.max_failure_rate:
            return None
        commonest, count = next(iter(result.errors.items()))
        example = next(
            each.partial.examples[commonest] for each in written.values() if commonest in each.partial.errors
        )
        stopped = f" The job stopped early, and left {result.not_tried:,} rows untried." if result.not_tried else ""
        message = (
            f"{result.failed:,} of {result.rows - result.not_tried:,} rows failed, more than max_failure_rate "
            f"({self.params.max_failure_rate:g}) allows.{stopped} The commonest error, in {count:,} rows, "
            f"is {commonest}: {example}"
        )
        return JobError(code=ErrorCode.TOO_MANY_FAILURES, message=message)
