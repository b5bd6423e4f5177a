"""Takes the excluded files and the repeated ones out of the shards, once all have been fetched.

Shards are fetched in any order, so which copy of a file comes first is known only then. Each verdict follows from the
hashes in the shards' tables alone. So it is the same on any number of ranks, after a fault, and in a retry.
"""

import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import closing
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from muster.wire.kinds.download import DownloadParams
from muster_workers.base.iterators import mapped
from muster_workers.data import shards
from muster_workers.distributed.group_by import GroupBy
from muster_workers.interfaces.context import RankContext
from muster_workers.kinds.download import hashes
from muster_workers.kinds.download.fetched_files import FetchedFiles, fetched_files, hash_columns
from muster_workers.kinds.download.outcomes import (
    DUPLICATE_CONTENT,
    DUPLICATE_URL,
    EXCLUDED,
    Filtered,
    Outcome,
    Payload,
    Row,
    duplicate,
    parsed_rows,
)
from muster_workers.kinds.download.planning.plan import DownloadPlan
from muster_workers.kinds.download.rows import RowFetcher
from muster_workers.kinds.download.shard_store import Shard, ShardStore
from muster_workers.kinds.download.spool import Spool, SpoolUsage
from muster_workers.storage import layout

_READ_AT_ONCE = 4
_REWRITTEN_AT_ONCE = 3
_BEAT_EVERY_S = 0.5
_IN_EXCLUDE = -1
"""The value of an excluded file's hash. It is less than any row's number."""


class _Verdict(NamedTuple):
    reason: str
    first_row: int | None = None


_Verdicts = dict[int, _Verdict]
"""By the number of each row that is left out."""


class Curation:
    def __init__(
        self,
        params: DownloadParams,
        context: RankContext,
        plan: DownloadPlan,
        fetcher: RowFetcher,
        store: ShardStore,
    ) -> None:
        self._params = params
        self._context = context
        self._plan = plan
        self._fetcher = fetcher
        self._shards = store
        self._usage = SpoolUsage()

    def run(self, mine: dict[int, Shard]) -> None:
        """Replace those of this rank's shards that hold a file too many. Every rank calls this.

        A file that an earlier job left out may be needed now, as when the copy that stayed is gone. It is fetched
        again, and may have changed, so another round follows.
        """
        for round in count():
            revise = partial(self._revise, mine, f".curated-{round}/")
            fetched_again = sum(mapped(revise, self._judge(mine), _REWRITTEN_AT_ONCE))
            if not any(self._context.group.all_gather(fetched_again)):
                return

    def _judge(self, mine: Mapping[int, Shard]) -> Iterator[tuple[int, _Verdicts]]:
        group, meter, dedupes = self._context.group, self._context.meter, self._params.dedupe == "content"
        with GroupBy(group, meter) as contents, GroupBy(group, meter) as excluded, GroupBy(group, meter) as stayers:
            of_content, of_exclusion, of_stayer = {}, {}, {}
            for number, files in zip(mine, mapped(self._files_in, mine.items(), _READ_AT_ONCE), strict=True):
                of_content[number] = contents.add(files.originals, files.rows) if dedupes else range(0)
                # A resized file may be in `exclude` as it came, or as another download resized it.
                versions = (files.originals, files.stored)[: 2 if self._params.resize else 1]
                of_exclusion[number] = [excluded.add(each, files.rows) for each in versions if self._plan.excluded]
            for index in group.pull(len(self._plan.excluded)):
                key = layout.plan_data_key(self._context.assignment.job_id, self._plan.excluded[index])
                excluded.add(hashes.from_bytes(self._context.storage.get(key)), _IN_EXCLUDE)
            contents.exchange()
            excluded.exchange()

            def of_files(number: int) -> _Verdicts:
                rows, firsts = contents.answers(of_content[number])
                verdicts = _duplicates(DUPLICATE_CONTENT, rows[firsts < rows].tolist(), firsts[firsts < rows].tolist())
                for rows, least in map(excluded.answers, of_exclusion[number]):
                    verdicts |= dict.fromkeys(rows[least == _IN_EXCLUDE].tolist(), _Verdict(EXCLUDED))
                return verdicts

            # The first row with a URL may itself be a copy. The other rows with that URL then name the row that stayed.
            for number in mine:
                copies = {row: first for row, (_, first) in of_files(number).items() if first is not None}
                stayers.add(hashes.from_numbers(np.array(list(copies), np.int64)), list(copies.values()))
                firsts = np.array(list(self._url_duplicates(number).values()), np.int64)
                of_stayer[number] = stayers.add(hashes.from_numbers(firsts), firsts)
            stayers.exchange()
            for number in mine:
                stayed = stayers.answers(of_stayer[number])[1].tolist()
                yield number, of_files(number) | _duplicates(DUPLICATE_URL, self._url_duplicates(number), stayed)

    def _files_in(self, numbered: tuple[int, Shard]) -> FetchedFiles:
        number, shard = numbered
        table = self._shards.files_of(number, shard.artifacts).read_table(hash_columns(self._params))
        return fetched_files(table, number * self._params.shard_size)

    def _url_duplicates(self, number: int) -> dict[int, int]:
        return self._plan.url_duplicates.among(self._shards.row_numbers(self._plan.units[number]), self._context)

    def _revise(self, mine: dict[int, Shard], folder: str, judged_shard: tuple[int, _Verdicts]) -> bool:
        """Write the shard again unless it agrees with the verdicts. Return whether a row was fetched for that."""
        number, verdicts = judged_shard
        context, unit, old, started = self._context, self._plan.units[number], mine[number], time.time()
        context.meter.beat()
        if not verdicts and old.partial.filtered_by.keys().isdisjoint((EXCLUDED, DUPLICATE_CONTENT)):
            return False
        stored, row_numbers = self._shards.read(unit, old), self._shards.row_numbers(unit)
        judged = ((at, self._judged(outcome, verdicts.get(row_numbers[at]))) for at, outcome in stored.items())
        if (outcomes := {position: outcome for position, outcome in judged if outcome}) == stored:
            return False
        rows = parsed_rows(table := self._shards.rows_of(unit))
        wanted = {position: row for position, row in enumerate(rows) if position not in outcomes}
        with closing(Spool(self._usage)) as spool:
            fetching = self._fetcher.start(wanted, spool, outcomes.__setitem__, large_bytes=None)
            while not wait([fetching], _BEAT_EVERY_S).done:  # A host may ask for a long pause.
                context.meter.beat()
            fetching.result()
            in_order = (outcomes[position] for position in range(unit.size))
            mine[number] = self._shards.write(
                unit, table, rows, in_order, started, is_checked=old.partial.is_checked, folder=folder
            )
        if not context.is_superseded():  # A later attempt may have read the old commit.
            for key in _keys_of(old) - _keys_of(mine[number]):
                context.storage.delete(key)
                context.meter.beat()
        return bool(wanted)

    def _judged(self, outcome: Outcome, verdict: _Verdict | None) -> Outcome | None:
        """Return the row's outcome by this verdict, or None if its file must be fetched again."""
        if verdict is None:
            return (
                None if isinstance(outcome, Filtered) and outcome.reason in (EXCLUDED, DUPLICATE_CONTENT) else outcome
            )
        if verdict.first_row is None:
            return Filtered(EXCLUDED, "its file is in `exclude`", _file_columns(outcome))
        key = shards.key_of_row(verdict.first_row, self._params.shard_size)
        return duplicate(verdict.reason, key, _file_columns(outcome))


def _duplicates(reason: str, rows: Iterable[int], firsts: Iterable[int]) -> _Verdicts:
    return {row: _Verdict(reason, first) for row, first in zip(rows, firsts, strict=True)}


def _file_columns(outcome: Outcome) -> Row:
    if isinstance(outcome, Payload):
        return {"sha256": outcome.sha256} | outcome.image_columns
    assert isinstance(outcome, Filtered)
    return {name: cell for name, cell in outcome.columns.items() if name != shards.DUPLICATE_OF}


def _keys_of(shard: Shard) -> set[str]:
    return {stored.key for stored in shard.artifacts.values()}
