"""Writes a shard's files and its commit, and reads back what became of each row."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import starmap

import pyarrow as pa

from muster.wire.kinds.download import DownloadParams
from muster_workers.data import shards
from muster_workers.interfaces.commits import Commits, Finished
from muster_workers.interfaces.context import RankContext
from muster_workers.interfaces.plans import Unit
from muster_workers.kinds.download import records
from muster_workers.kinds.download.formats import FORMATS, Sample
from muster_workers.kinds.download.manifest import parsed_rows
from muster_workers.kinds.download.outcomes import Large, Outcome, Payload, Row
from muster_workers.kinds.download.records import ShardCounts
from muster_workers.kinds.download.redaction import redacted_message, redacted_table
from muster_workers.net.errors import FetchError
from muster_workers.storage import layout

Shard = Finished[ShardCounts]


class ShardStore:
    def __init__(self, params: DownloadParams, context: RankContext, commits: Commits) -> None:
        self._params = params
        self._context = context
        self._commits = commits
        self._own_columns = shards.OWN_COLUMNS | (shards.IMAGE_COLUMNS if params.wants_images else {})

    def read(self, unit: Unit, shard: Shard) -> dict[int, Outcome]:
        name = shards.shard_name(unit.number)
        files = FORMATS[self._params.format](self._context, name, shard.artifacts, self._context.artifact_key)
        outcomes: dict[int, Outcome] = {}
        for position, record in enumerate(files.read_table(list(self._own_columns)).to_pylist()):
            if record["status"] == shards.SUCCESS:
                outcomes[position] = files.payload_of(position, record)
            elif record["status"] == records.DEFERRED:
                outcomes[position] = Large(record["payload_bytes"])
            else:
                outcomes[position] = FetchError(record["error_class"], record["error_message"])
        return outcomes

    def write(
        self,
        unit: Unit,
        table: pa.Table,
        rows: list[Row],
        outcomes: Iterable[Outcome],
        started: float,
        *,
        is_checked: bool,
    ) -> Shard:
        """Store the shard with its URLs' secrets hidden. `rows` are those of `table`, and each has an outcome."""
        urls = [row["url"] for row in rows]
        if (shown := redacted_table(table)) is not table:
            table, rows = shown, parsed_rows(shown)
        name, samples = shards.shard_name(unit.number), list[Sample]()
        files = FORMATS[self._params.format](self._context, name, {}, self._context.artifact_key)

        def as_sample(position: int, outcome: Outcome) -> Sample:
            if isinstance(outcome, FetchError):
                outcome = replace(outcome, message=redacted_message(outcome.message, urls[position]))
            key = shards.sample_key(unit.number, position, self._params.shard_size)
            record = records.record_of(rows[position], key, outcome, self._own_columns)
            samples.append((record, outcome if isinstance(outcome, Payload) else None))
            return samples[-1]

        files.write_payloads(starmap(as_sample, enumerate(outcomes)))
        written = [record for record, _ in samples]
        counts = records.counts_of(written, is_checked=is_checked)
        if is_draft := bool(counts.large):
            files.move_to(partial(self.draft_key, unit.number))
        files.write_table(records.table_of_records(table, written, self._own_columns), samples)
        if not is_draft:
            with files.writing(f"{name}_stats.json") as upload:
                upload.write(records.statistics_of(counts, started))
        shard = self._commits.put(unit.number, counts, files.artifacts)
        if not is_draft:
            self._commits.log(unit.number, unit.size, reused=False)
        return shard

    def draft_key(self, number: int, name: str) -> str:
        assignment = self._context.assignment
        return f"{layout.drafts_folder(assignment.job_id, number)}/{assignment.attempt}/{name}"
