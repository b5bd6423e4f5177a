import json
import tarfile
import time
from collections import Counter
from collections.abc import Sequence
from typing import IO, Any, cast

import pyarrow as pa

from muster.wire.download import DownloadParams, DownloadResult
from muster.wire.jobs import ErrorCode, JobError
from muster_workers.data import shards
from muster_workers.data.parquet import to_parquet
from muster_workers.failures import BadInput
from muster_workers.iterators import batched
from muster_workers.kinds.base import Findings
from muster_workers.kinds.download.manifest import read_manifest
from muster_workers.kinds.download.shard_writer import ShardWriter
from muster_workers.kinds.units import Partial, Plan, Unit, UnitKind
from muster_workers.net.errors import is_transient
from muster_workers.net.fetcher import Terms


class ShardCounts(Partial):
    bytes: int
    errors: dict[str, int]
    examples: dict[str, str]
    """A message for each error class."""


class Download(UnitKind[DownloadParams, Plan, ShardCounts]):
    """A unit is one shard."""

    plan_type = Plan
    partial_type = ShardCounts
    counts = "rows"

    def plan(self) -> Plan:
        manifest = read_manifest(self.params, self.context.inputs)
        schema = pa.schema((name, pa.string()) for name in manifest.columns)
        units = self.cut(batched(manifest.rows, self.params.shard_size), schema)
        if not units:
            raise BadInput("The manifest has no rows")
        return Plan(units=units)

    def run_unit(self, plan: Plan, unit: Unit, rows: pa.Table) -> ShardCounts:
        name, started = shards.shard_name(unit.number), time.time()
        records = self._write_tar(f"{name}.tar", unit, rows)
        schema = pa.schema(dict.fromkeys(rows.column_names, pa.string()) | shards.OWN_COLUMNS)
        self.context.save_artifact(f"{name}.parquet", to_parquet(pa.Table.from_pylist(records, schema)))
        self.context.save_artifact(f"{name}_stats.json", _stats(records, started))
        failed = [record for record in records if record["error_class"]]
        return ShardCounts(
            bytes=sum(record["payload_bytes"] or 0 for record in records),
            errors=Counter(record["error_class"] for record in failed),
            examples={record["error_class"]: record["error_message"] for record in failed},
        )

    def worth_redoing(self, partial: ShardCounts) -> bool:
        # The operator may have allowed the network since.
        return any(is_transient(error) or error == "blocked_address" for error in partial.errors)

    def merge(self, plan: Plan, partials: Sequence[ShardCounts]) -> Findings:
        errors = sum((Counter(partial.errors) for partial in partials), Counter[str]())
        result = DownloadResult(
            rows=plan.rows,
            succeeded=plan.rows - errors.total(),
            failed=errors.total(),
            bytes=sum(partial.bytes for partial in partials),
            shards=len(partials),
            errors=dict(errors.most_common()),
            dataset=f"job://{self.context.assignment.job_id}",
        )
        if result.failed / result.rows <= self.params.max_failure_rate:
            return Findings(result)
        commonest, count = errors.most_common(1)[0]
        example = next(partial.examples[commonest] for partial in partials if commonest in partial.examples)
        message = (
            f"{result.failed:,} of {result.rows:,} rows failed, more than max_failure_rate "
            f"({self.params.max_failure_rate:g}) allows. The commonest error, in {count:,} rows, "
            f"is {commonest}: {example}"
        )
        return Findings(result, JobError(code=ErrorCode.TOO_MANY_FAILURES, message=message))

    def _write_tar(self, name: str, unit: Unit, rows: pa.Table) -> list[dict[str, Any]]:
        fetcher = self.context.inputs.fetcher
        bodies = fetcher.fetch_all(rows["url"].to_pylist(), Terms(timeout_s=self.params.request_timeout_s))
        with (
            self.context.write_artifact(name) as upload,
            tarfile.TarFile(fileobj=cast(IO[bytes], upload), mode="w", copybufsize=2**20) as tar,
        ):
            writer = ShardWriter(tar)
            for place, (row, body) in enumerate(zip(rows.to_pylist(), bodies, strict=True)):
                writer.add(shards.sample_key(unit.number, place, self.params.shard_size), row, body)
                self.context.meter.advance(1)
        return writer.records


def _stats(records: list[dict[str, Any]], started: float) -> bytes:
    ended = time.time()
    successes = sum(record["status"] == shards.SUCCESS for record in records)
    stats = {
        "format_version": 1,
        "count": len(records),
        "successes": successes,
        "failed_to_download": len(records) - successes,
        "failed_to_resize": 0,
        "duration": ended - started,
        "start_time": started,
        "end_time": ended,
        "status_dict": Counter(record["error_class"] or shards.SUCCESS for record in records),
    }
    return json.dumps(stats, indent=2).encode()
