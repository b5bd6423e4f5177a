"""Writes a shard's files and its commit, and reads back what became of each row."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import starmap

import pyarrow as pa

from muster.wire.kinds.download import DownloadParams
from muster_workers.base.messages import Artifacts
from muster_workers.data import shards
from muster_workers.interfaces.commits import Commits, Finished
from muster_workers.interfaces.context import RankContext
from muster_workers.interfaces.plans import Unit
from muster_workers.kinds.download import records
from muster_workers.kinds.download.formats import FORMATS, Sample, ShardFiles
from muster_workers.kinds.download.outcomes import Large, Outcome, Payload, Row, parsed_rows
from muster_workers.kinds.download.records import ShardCounts
from muster_workers.kinds.download.redaction import redacted_message, redacted_table
from muster_workers.net.errors import FetchError
from muster_workers.storage import layout

Shard = Finished[ShardCounts]


class ShardStore:
    def __init__(
        self, params: DownloadParams, context: RankContext, commits: Commits, rows_of: Callable[[Unit], pa.Table]
    ) -> None:
        self.rows_of = rows_of
        """Reads a shard's rows of the manifest."""
        self._params = params
        self._context = context
        self.commits = commits
        self._own_columns = shards.own_columns(params)

    def row_numbers(self, unit: Unit) -> range:
        """Return where the shard's rows stand in the manifest."""
        first = unit.number * self._params.shard_size
        return range(first, first + unit.size)

    def files_of(self, number: int, artifacts: Artifacts, folder: str = "") -> ShardFiles:
        context, name = self._context, shards.shard_name(number)
        return FORMATS[self._params.format](context, name, artifacts, lambda file: context.artifact_key(folder + file))

    def read(self, unit: Unit, shard: Shard) -> dict[int, Outcome]:
        files, outcomes = self.files_of(unit.number, shard.artifacts), dict[int, Outcome]()
        for position, record in enumerate(files.read_table(list(self._own_columns)).to_pylist()):
            if record["status"] == shards.SUCCESS:
                outcomes[position] = files.payload_of(position, record)
            elif record["status"] == records.DEFERRED:
                outcomes[position] = Large(record["payload_bytes"])
            elif record["status"] == shards.FILTERED:
                outcomes[position] = records.filtered_of(record)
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
        folder: str = "",
    ) -> Shard:
        """Store the shard with its URLs' secrets hidden. `rows` are those of `table`, and each has an outcome.

        A shard that this attempt has written before needs a `folder`, so that its last commit holds until the next.
        """
        urls = [row["url"] for row in rows]
        if (shown := redacted_table(table)) is not table:
            table, rows = shown, parsed_rows(shown)
        name, samples = shards.shard_name(unit.number), list[Sample]()
        files = self.files_of(unit.number, {}, folder)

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
        shard = self.commits.put(unit.number, counts, files.artifacts)
        if not (is_draft or folder):
            self.commits.log(unit.number, unit.size, reused=False)
        return shard

    def draft_key(self, number: int, name: str) -> str:
        assignment = self._context.assignment
        return f"{layout.drafts_folder(assignment.job_id, number)}/{assignment.attempt}/{name}"
