"""What the report says of the stored files. Each rank reads its own shards' tables, and rank 0 adds them up."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from muster.wire.kinds.download import DownloadParams
from muster.wire.tasks.classification import LABEL
from muster.wire.uris import IMAGE_SUFFIXES
from muster_workers.base.iterators import mapped
from muster_workers.base.messages import Artifacts
from muster_workers.data import shards
from muster_workers.data.formats.delimited import Column
from muster_workers.distributed.group_by import GroupBy
from muster_workers.interfaces.context import RankContext
from muster_workers.kinds.download.fetched_files import fetched_files, hash_columns
from muster_workers.kinds.download.outcomes import Row
from muster_workers.kinds.download.planning.plan import DownloadPlan
from muster_workers.kinds.download.shard_store import Shard, ShardStore

BYTE_EDGES = [0, *(step * 10**power for power in range(3, 13) for step in (1, 2, 5))]
SIDE_EDGES = [0, *(2**power for power in range(5, 14))]

_SAMPLES = 18
_MOST_LABELS = 100_000
_READ_AT_ONCE = 4
_COLUMNS = ["key", "status", "payload_name", "payload_offset", "payload_bytes"]
_IS_IMAGE = rf"(?i)\.({'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)})$"


class Example(NamedTuple):
    """A row, with what it takes to read its file."""

    shard: int
    position: int
    record: Row
    artifacts: Artifacts


@dataclass
class Census:
    label_column: str | None
    sizes: Counter[int] = field(default_factory=Counter)
    """The files by the greatest of `BYTE_EDGES` that they reach."""
    sides: Counter[int] = field(default_factory=Counter)
    """The images by the greatest of `SIDE_EDGES` that their original's shorter side reaches."""
    labels: Counter[str] = field(default_factory=Counter)
    """It stops growing once it is too large to be a list of classes."""
    samples: dict[str, Example] = field(default_factory=dict)
    """The images with the least hashes, by hash. That is a fair sample, and the same on any number of ranks."""
    repeats: list[tuple[int, Example]] = field(default_factory=list)
    """The contents that most rows brought, each with that count and its first row."""

    @property
    def has_classes(self) -> bool:
        return 0 < len(self.labels) <= _MOST_LABELS

    def add(self, other: "Census") -> None:
        self.sizes.update(other.sizes)
        self.sides.update(other.sides)
        self.labels.update(other.labels if len(self.labels) <= _MOST_LABELS else {})
        # Of two rows with one hash, the earlier one comes later here, and so stays.
        by_row = sorted([*self.samples.items(), *other.samples.items()], key=lambda each: each[1][:2], reverse=True)
        self.samples = dict(sorted(dict(by_row).items())[:_SAMPLES])
        self.repeats = sorted([*self.repeats, *other.repeats], key=lambda each: (-each[0], each[1][:2]))


class CensusTaker:
    def __init__(self, params: DownloadParams, context: RankContext, plan: DownloadPlan, store: ShardStore) -> None:
        self._shard_size = params.shard_size
        self._context = context
        self._shards = store
        labels = (plan.columns[at] for name in LABEL.names for at in Column("", name, ()).matches(plan.columns))
        self._label = next(labels, None)
        self._sides = ["original_width", "original_height"] if params.wants_images else []
        self._columns = [*_COLUMNS, *hash_columns(params), *self._sides, *filter(None, [self._label])]

    def take(self, mine: Mapping[int, Shard]) -> Census:
        """Return the whole dataset's census on rank 0. Every rank calls this."""
        group, census = self._context.group, Census(self._label)
        tables = mapped(lambda number: self._read(number, mine[number], self._columns), mine, _READ_AT_ONCE)
        with GroupBy(group, self._context.meter) as contents:
            for (number, shard), table in zip(mine.items(), tables, strict=True):
                files = fetched_files(table, number * self._shard_size)
                contents.add(files.originals, files.rows)
                census.add(self._of_shard(number, shard, table))
            contents.exchange()
        for rows, first_row in contents.most_repeated:
            number, position = divmod(first_row, self._shard_size)
            if number in mine:
                table = self._read(number, mine[number], ["url", *_COLUMNS])
                census.repeats.append((rows, _example(number, mine[number], position, table)))
        total = Census(self._label)
        for each in group.gather(census):
            total.add(each)
        return total

    def _read(self, number: int, shard: Shard, columns: list[str]) -> pa.Table:
        return self._shards.files_of(number, shard.artifacts).read_table(columns)

    def _of_shard(self, number: int, shard: Shard, table: pa.Table) -> Census:
        is_stored, census = pc.equal(table["status"], shards.SUCCESS), Census(self._label)
        census.sizes = _histogram(table["payload_bytes"].filter(is_stored), BYTE_EDGES)
        if self._sides:
            shorter = pc.min_element_wise(*(table[side] for side in self._sides))
            census.sides = _histogram(shorter.filter(is_stored), SIDE_EDGES)
        if self._label and _may_be_a_class(table[self._label].type):
            labels = table[self._label].filter(is_stored).to_pylist()
            census.labels = Counter("" if label is None else f"{label!s:.100}" for label in labels)
            table = table.rename_columns({self._label: "label"})
        elif self._label:
            table = table.drop_columns(self._label)
        is_image = pc.and_(is_stored, pc.match_substring_regex(table["payload_name"], _IS_IMAGE).fill_null(False))
        of_images = pc.if_else(is_image, table["sha256"], None)
        by_hash = pc.array_sort_indices(of_images.combine_chunks()).to_numpy()  # The nulls come last.
        for position in by_hash[: len(table) - of_images.null_count]:
            if len(census.samples) == _SAMPLES:
                break
            if (sha256 := of_images[position].as_py()) not in census.samples:
                census.samples[sha256] = _example(number, shard, int(position), table)
        return census


def _example(number: int, shard: Shard, position: int, table: pa.Table) -> Example:
    [record], name = table[position : position + 1].to_pylist(), shards.shard_name(number)
    needed = (f"{name}.tar", f"{name}.parquet", record["payload_name"])
    return Example(
        number, position, record, {each: shard.artifacts[each] for each in needed if each in shard.artifacts}
    )


def _histogram(values: pa.ChunkedArray, edges: list[int]) -> Counter[int]:
    counts = np.bincount(np.searchsorted(edges, values.to_numpy(), side="right") - 1)
    return Counter({edge: count for edge, count in zip(edges, counts.tolist(), strict=False) if count})


def _may_be_a_class(type: pa.DataType) -> bool:
    return any(test(type) for test in (pa.types.is_string, pa.types.is_integer, pa.types.is_boolean))
