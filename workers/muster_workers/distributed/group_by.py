"""Finds the least value under each hash, over all ranks, with no rank holding all the hashes.

It is a partitioned, external GROUP BY. A rank sums up its entries in runs, which it spills to disk sorted by hash. The
ranks then go through the hashes one range at a time, and each hash has one rank that sees all of its totals.
"""

import math
import tempfile
from bisect import bisect_right
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from muster_workers.base.failures import on_temporary_disk
from muster_workers.base.meter import Meter
from muster_workers.distributed.group import Group

HASH = np.dtype([("high", ">u8"), ("low", ">u8")])
"""The first 128 bits of a hash."""

Hashes = NDArray[Any]
Values = NDArray[np.int64]

_TOTAL = np.dtype([("high", "u8"), ("low", "u8"), ("least", "i8"), ("count", "i8")])
_ENTRY = np.dtype([("value", "i8"), ("total", "i8")])
_ENTRIES_IN_MEMORY = 2**17
_RANGE_BITS = 12
_MOST_REPEATED = 10


class Repeat(NamedTuple):
    """A hash with several entries."""

    entries: int
    least: int


class _Run(NamedTuple):
    first_entry: int
    bounds: Values
    """Where among all the rank's totals each range of hashes begins, and where the last one ends."""


class GroupBy:
    """Every rank calls `add` any number of times, then `exchange` once, and then `answers` for what it added."""

    def __init__(self, group: Group, meter: Meter) -> None:
        self.most_repeated: list[Repeat] = []
        """After `exchange`, the hashes with the most entries. It is the same on every rank."""
        self._group = group
        self._meter = meter
        self._added = 0
        self._held: list[NDArray[Any]] = []
        self._runs: list[_Run] = []
        self._last_read: tuple[_Run | None, Values] = None, np.empty(0, np.int64)
        self._entries, self._totals = _ArrayFile(_ENTRY), _ArrayFile(_TOTAL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._entries.close()
        self._totals.close()

    def add(self, hashes: Hashes, values: ArrayLike) -> range:
        """Add an entry for each hash, and return their places, which `answers` takes."""
        added = np.empty(len(hashes), _TOTAL)
        added["high"], added["low"], added["least"], added["count"] = hashes["high"], hashes["low"], values, 1
        self._held.append(added)
        self._added += len(added)
        if self._added - self._entries.size >= _ENTRIES_IN_MEMORY:
            self._spill()
        self._meter.beat()
        return range(self._added - len(added), self._added)

    def exchange(self) -> None:
        self._spill()
        rounds = min(math.ceil(max(self._group.all_gather(self._totals.size)) / _ENTRIES_IN_MEMORY), 2**_RANGE_BITS)
        for first, stop in pairwise(np.linspace(0, 2**_RANGE_BITS, rounds + 1, dtype=int)):
            of_runs = [self._totals.read(run.bounds[first], run.bounds[stop]) for run in self._runs]
            for run, totals in zip(
                self._runs, _split_like(self._exchanged(np.concatenate(of_runs)), of_runs), strict=True
            ):
                self._totals.write(run.bounds[first], totals)
            self._meter.beat()
        self.most_repeated = _most([each for theirs in self._group.all_gather(self.most_repeated) for each in theirs])

    def answers(self, places: range) -> tuple[Values, Values]:
        """Return the entries' own values, and for each the least value under its hash."""
        entries = self._entries.read(places.start, places.stop)
        if not places:
            return entries["value"], entries["value"]
        run = self._runs[bisect_right(self._runs, places.start, key=lambda run: run.first_entry) - 1]
        if self._last_read[0] is not run:  # Callers ask in the order in which they added.
            self._last_read = run, self._totals.read(run.bounds[0], run.bounds[-1])["least"]
        return entries["value"], self._last_read[1][entries["total"]]

    def _spill(self) -> None:
        added, self._held = np.concatenate([np.empty(0, _TOTAL), *self._held]), []
        entries = np.empty(len(added), _ENTRY)
        entries["value"] = added["least"]
        totals, entries["total"] = _summed(added)
        sizes = np.bincount((totals["high"] >> (64 - _RANGE_BITS)).astype(np.int64), minlength=2**_RANGE_BITS)
        self._runs.append(_Run(self._entries.size, self._totals.size + np.cumsum([0, *sizes])))
        self._entries.write(self._entries.size, entries)
        self._totals.write(self._totals.size, totals)

    def _exchanged(self, totals: NDArray[Any]) -> NDArray[Any]:
        """Return the same totals, each with the least value that any rank has under its hash."""
        group, (mine, mine_of_total) = self._group, _summed(totals)
        owners = (mine["low"] % group.size).astype(np.int64)
        by_owner = np.argsort(owners, kind="stable")
        parts = group.all_to_all(np.split(mine[by_owner], np.cumsum(np.bincount(owners, minlength=group.size))[:-1]))
        owned, owned_of_received = _summed(np.concatenate(parts))
        self._note_repeats(owned[owned["count"] > 1])
        mine["least"][by_owner] = np.concatenate(
            group.all_to_all(_split_like(owned["least"][owned_of_received], parts))
        )
        return mine[mine_of_total]

    def _note_repeats(self, totals: NDArray[Any]) -> None:
        top = totals[np.lexsort((totals["least"], -totals["count"]))[:_MOST_REPEATED]]
        self.most_repeated = _most([*self.most_repeated, *map(Repeat, top["count"].tolist(), top["least"].tolist())])


class _ArrayFile:
    """An array in a temporary file. It is not mapped, so it takes no resident memory."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.size = 0
        self._dtype = dtype
        with on_temporary_disk():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.close = self._file.close

    def read(self, start: int, stop: int) -> NDArray[Any]:
        with on_temporary_disk():
            self._file.seek(start * self._dtype.itemsize)
            return np.frombuffer(self._file.read((stop - start) * self._dtype.itemsize), self._dtype)

    def write(self, start: int, items: NDArray[Any]) -> None:
        with on_temporary_disk():
            self._file.seek(start * self._dtype.itemsize)
            self._file.write(items.tobytes())
        self.size = max(self.size, int(start) + len(items))


def _summed(totals: NDArray[Any]) -> tuple[NDArray[Any], Values]:
    """Return one total for each distinct hash, sorted, and for each given total the index of the one it went into."""
    order = np.lexsort((totals["low"], totals["high"]))
    high, low = totals["high"][order], totals["low"][order]
    is_first = np.ones(len(order), bool)
    is_first[1:] = (high[1:] != high[:-1]) | (low[1:] != low[:-1])
    starts = np.flatnonzero(is_first)
    sums, sum_of_total = totals[order[starts]], np.empty(len(order), np.int64)
    sums["least"] = np.minimum.reduceat(totals["least"][order], starts)
    sums["count"] = np.add.reduceat(totals["count"][order], starts)
    sum_of_total[order] = np.cumsum(is_first) - 1
    return sums, sum_of_total


def _split_like(whole: NDArray[Any], parts: list[NDArray[Any]]) -> list[NDArray[Any]]:
    return np.split(whole, np.cumsum(list(map(len, parts)))[:-1])


def _most(repeats: list[Repeat]) -> list[Repeat]:
    return sorted(repeats, key=lambda repeat: (-repeat.entries, repeat.least))[:_MOST_REPEATED]
