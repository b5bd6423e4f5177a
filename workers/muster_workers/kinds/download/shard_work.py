"""One rank's share of a download, in three rounds that all ranks go through together.

1. Shards. One that meets a large file defers it, and is stored as a draft.
2. Large files, each a unit of its own.
3. Drafts, which are put together with their large files.
"""

import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from functools import lru_cache
from typing import TypeVar

from muster.wire.kinds.download import DownloadParams
from muster_workers.data import shards
from muster_workers.interfaces.context import RankContext
from muster_workers.interfaces.plans import Unit
from muster_workers.kinds.download.failure_counter import FailureCounter
from muster_workers.kinds.download.large import LargeFile, store_large_file
from muster_workers.kinds.download.outcomes import (
    DUPLICATE_URL,
    Filtered,
    Large,
    Outcome,
    Payload,
    Row,
    duplicate,
    parsed_rows,
)
from muster_workers.kinds.download.overlap import overlapped
from muster_workers.kinds.download.planning.plan import DownloadPlan
from muster_workers.kinds.download.recheck import Corrections, corrected, corrections_of, is_wrong_file
from muster_workers.kinds.download.records import ShardCounts
from muster_workers.kinds.download.redaction import redacted_table
from muster_workers.kinds.download.rows import RowFetcher
from muster_workers.kinds.download.shard_store import Shard, ShardStore
from muster_workers.kinds.download.spool import DISK_BYTES, MEMORY_BYTES, Spool, SpoolUsage
from muster_workers.net.errors import NOT_TRIED, FetchError
from muster_workers.storage import Missing, layout

T = TypeVar("T")

# A large file costs a second request, and in a tar a second write. Many shards keep all ranks busy anyway.
_LARGE_BYTES = 8 * 2**20
_LARGE_BYTES_AMONG_MANY = 64 * 2**20
_MANY_SHARDS = 64

# These limit how much a rank takes on while a slow host keeps its earlier shards open.
_OPEN_SHARDS = 32
_OPEN_ROWS = 20_000
_OPEN_LARGE_FILES = 6

# So many shards are written while their rows arrive, and need little spool. Each holds an upload's buffer meanwhile.
_STREAMED_SHARDS = 3
_POLL_S = 0.02


class ShardWork:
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
        self._shards, self._commits = store, store.commits
        distinct_rows = plan.rows - plan.url_duplicates.rows
        self._failures = FailureCounter(
            context.group.key_values, params.max_failure_rate, distinct_rows, params.shard_size, fetcher.halt
        )
        self._usage = SpoolUsage()
        self._streamed_shards = threading.Semaphore(_STREAMED_SHARDS)
        self._open_rows: dict[int, int] = {}
        self._large_bytes: int | None = _LARGE_BYTES if len(plan.units) < _MANY_SHARDS else _LARGE_BYTES_AMONG_MANY
        if fetcher.holds_files_whole:
            self._large_bytes = None

    def run(self) -> dict[int, Shard]:
        """Do this rank's share, and return the shards that it finished."""
        group = self._context.group
        mine = self._overlapped(self._fetch_shard, self._pull_shards(), _OPEN_SHARDS, self._wants_another_shard)
        own_drafts = {number: mine.pop(number) for number in list(mine) if mine[number].partial.large}
        if not (drafts := group.broadcast(group.merge(own_drafts))):
            return mine
        large, numbers = self._fetch_large_files(drafts), list(drafts)
        pulled = (numbers[index] for index in group.pull(len(numbers)))
        return mine | {number: self._complete(number, drafts[number], large) for number in pulled}

    def _overlapped(
        self, work: Callable[[int], T], numbers: Iterator[int], most: int, wants_more: Callable[[bool], bool]
    ) -> dict[int, T]:
        def on_tick() -> None:
            self._failures.share()
            if self._fetcher.fetcher.in_flight:  # a host may ask for a long pause, and each has a limit of its own
                self._context.meter.beat()

        return overlapped(work, numbers, most=most, wants_more=wants_more, on_tick=on_tick, abort=self._fetcher.close)

    def _pull_shards(self) -> Iterator[int]:
        """Yield this rank's shards in shuffled order, which balances hosts and gives a fair sample of failures."""
        order = random.Random(0).sample(self._plan.units, len(self._plan.units))
        for index in self._context.group.pull(len(order)):
            if self._failures.has_stopped:
                return
            self._failures.begin(order[index].size)
            self._open_rows[order[index].number] = order[index].size
            yield order[index].number

    def _wants_another_shard(self, is_idle: bool) -> bool:
        open_rows, spooled = sum(list(self._open_rows.values())), self._usage.in_memory + self._usage.on_disk
        if is_idle:
            return open_rows < _OPEN_ROWS and spooled < DISK_BYTES / 2
        return open_rows <= self._params.connections / 2 and spooled < MEMORY_BYTES

    def _fetch_shard(self, number: int) -> Shard:
        unit, shard = self._plan.units[number], None
        if found := self._commits.find(number, ShardCounts):
            with suppress(Missing):  # the earlier job was deleted just now
                shard = self._from_earlier(unit, found)
        shard = shard or self._fetch_rows(unit, None, {})
        del self._open_rows[number]
        return shard

    def _from_earlier(self, unit: Unit, earlier: Shard) -> Shard | None:
        """Take the shard as it is, or else write it again with the rows that are worth keeping."""
        corrections: Corrections = {}
        is_reusable = _is_reusable(earlier)
        if not earlier.partial.is_checked:
            table, outcomes = self._shards.rows_of(unit), self._shards.read(unit, earlier)
            corrections = corrections_of(outcomes, parsed_rows(table), self._params, is_listing=self._plan.is_listing)
            is_reusable = is_reusable and not corrections and redacted_table(table) is table
        if not is_reusable:
            return self._fetch_rows(unit, earlier, corrections)
        if shard := self._commits.adopt(unit.number, earlier):
            self._context.meter.skip(unit.size - len(shard.partial.large))
            self._failures.fail(shard.partial.failed)
            self._commits.log(unit.number, unit.size, reused=True)
        return shard

    def _fetch_rows(self, unit: Unit, earlier: Shard | None, corrections: Corrections) -> Shard:
        """Fetch the rows that `earlier` lacks, and write the shard."""
        started, table, meter = time.time(), self._shards.rows_of(unit), self._context.meter
        rows, outcomes, is_checked = parsed_rows(table), {}, True
        if earlier:
            outcomes = _kept(corrected(self._shards.read(unit, earlier), corrections), inherited=earlier.inherited)
            is_checked = earlier.partial.is_checked or not outcomes
        outcomes = self._url_duplicates(unit) | outcomes
        meter.skip(sum(not isinstance(outcome, Large) for outcome in outcomes.values()))
        self._failures.fail(sum(isinstance(outcome, FetchError) for outcome in outcomes.values()))
        wanted = {position: row for position, row in enumerate(rows) if position not in outcomes}
        self._open_rows[unit.number] = len(wanted)

        def note(position: int, outcome: Outcome) -> None:
            outcomes[position] = outcome
            self._open_rows[unit.number] -= 1
            self._count(outcome)

        with closing(Spool(self._usage)) as spool, ExitStack() as stack:
            fetching = self._fetcher.start(wanted, spool, note, large_bytes=self._large_bytes)
            stack.callback(fetching.cancel)
            if self._streamed_shards.acquire(blocking=False):
                stack.callback(self._streamed_shards.release)
            else:
                fetching.result()
            in_order = _as_they_arrive(outcomes, len(rows), fetching)
            return self._shards.write(unit, table, rows, in_order, started, is_checked=is_checked)

    def _url_duplicates(self, unit: Unit) -> dict[int, Outcome]:
        size = self._params.shard_size
        firsts = self._plan.url_duplicates.among(self._shards.row_numbers(unit), self._context)
        return {
            row % size: duplicate(DUPLICATE_URL, shards.key_of_row(first, size), {}) for row, first in firsts.items()
        }

    def _count(self, outcome: Outcome) -> None:
        if isinstance(outcome, Payload | Filtered):
            self._context.meter.advance(1)
        elif isinstance(outcome, FetchError) and outcome.error_class != NOT_TRIED:
            self._context.meter.advance(1)
            self._failures.fail(1)

    def _fetch_large_files(self, drafts: Mapping[int, Shard]) -> dict[tuple[int, int], LargeFile]:
        """Fetch the deferred files, and return them all on every rank, by shard and position.

        Within a shard the largest go first, so that the ranks finish together.
        """
        group = self._context.group
        files = sorted(
            (number, -size, position)
            for number, draft in drafts.items()
            for position, size in draft.partial.large.items()
        )
        self._context.meter.bytes_due = -sum(size for _, size, _ in files) if group.rank == 0 else 0
        rows_of = lru_cache(2)(lambda number: parsed_rows(self._shards.rows_of(self._plan.units[number])))

        def fetch(index: int) -> LargeFile:
            number, size, position = files[index]
            return self._fetch_large_file(number, position, -size, rows_of(number)[position])

        are_many = len(files) > 2 * _OPEN_LARGE_FILES * group.size  # so no rank can take more than its share
        mine = self._overlapped(fetch, group.pull(len(files)), _OPEN_LARGE_FILES, lambda is_idle: is_idle or are_many)
        return {(files[index][0], files[index][2]): file for index, file in group.broadcast(group.merge(mine)).items()}

    def _fetch_large_file(self, number: int, position: int, size: int, row: Row) -> LargeFile:
        context, name = self._context, f"{number}-{position}"
        key = (
            context.artifact_key(row["payload_name"]) if "payload_name" in row else self._shards.draft_key(number, name)
        )
        if (found := self._commits.find(name, LargeFile)) and (stored := found.partial.stored):
            with suppress(Missing):
                if found.partial.is_checked or self._is_right(row, found.partial):
                    if found.inherited:
                        context.storage.copy(stored.key, key)
                        found.partial.stored = stored.model_copy(update={"key": key})
                        self._commits.put(name, found.partial, {})
                    context.meter.skip(1)
                    context.meter.bytes_due -= size
                    return found.partial
        file = store_large_file(row, key, size, self._fetcher, context)
        self._count(file.outcome(context.storage))
        return self._commits.put(name, file, {}).partial if file.stored else file

    def _is_right(self, row: Row, file: LargeFile) -> bool:
        payload = file.outcome(self._context.storage)
        return isinstance(payload, Payload) and not is_wrong_file(row, payload, is_listing=self._plan.is_listing)

    def _complete(self, number: int, draft: Shard, large: Mapping[tuple[int, int], LargeFile]) -> Shard:
        context, unit = self._context, self._plan.units[number]
        started, table, outcomes = time.time(), self._shards.rows_of(unit), self._shards.read(unit, draft)
        outcomes |= {position: large[number, position].outcome(context.storage) for position in draft.partial.large}
        shard = self._shards.write(
            unit, table, parsed_rows(table), outcomes.values(), started, is_checked=draft.partial.is_checked
        )
        if not context.is_superseded():
            context.storage.delete_folder(layout.drafts_folder(context.assignment.job_id, number))
        return shard


def _as_they_arrive(outcomes: Mapping[int, Outcome], count: int, fetching: Future[None]) -> Iterator[Outcome]:
    """Yield the outcomes in the order of their rows. Polling wakes this thread far less often than a signal would."""
    for position in range(count):
        while position not in outcomes:
            with suppress(TimeoutError):
                fetching.result(_POLL_S)
        yield outcomes[position]


def _is_reusable(shard: Shard) -> bool:
    """Return whether an earlier shard has no row to fetch again.

    A retry fetches every failed row again. A later attempt of the same job fetches only those that were not tried.
    """
    counts = shard.partial
    return counts.succeeded + counts.filtered == counts.rows if shard.inherited else not counts.not_tried


def _kept(outcomes: Mapping[int, Outcome], *, inherited: bool) -> dict[int, Outcome]:
    """Return the outcomes of the rows that need no fetching, by the rule of `_is_reusable`."""
    return {
        position: outcome
        for position, outcome in outcomes.items()
        if not isinstance(outcome, FetchError) or not (inherited or outcome.error_class == NOT_TRIED)
    }
