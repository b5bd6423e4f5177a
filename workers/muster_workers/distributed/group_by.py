"""Finds the least value under each hash, over all ranks, with no rank holding all the hashes.

It is a partitioned, external GROUP BY. A rank spills its entries to disk in sorted runs. The ranks then go through
the hashes one range at a time, and each hash of the range has one rank that sees all of its entries.
"""

import math
import os
import tempfile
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

_ENTRY = np.dtype([("high", "u8"), ("low", "u8"), ("value", "i8"), ("place", "i8")])
_TOTAL = np.dtype([("high", "u8"), ("low", "u8"), ("value", "i8"), ("count", "i8")])
_ANSWER = np.dtype([("value", "i8"), ("least", "i8")])
_ENTRIES_IN_MEMORY = 2**17
_RANGE_BITS = 12
_MOST_REPEATED = 10


class Repeat(NamedTuple):
    """A hash with several entries."""

    entries: int
    least: int


class GroupBy:
    """Every rank calls `add` any number of times, then `exchange` once, and then `answers` for what it added."""

    def __init__(self, group: Group, meter: Meter) -> None:
        self.most_repeated: list[Repeat] = []
        """After `exchange`, the hashes with the most entries. It is the same on every rank."""
        self._group = group
        self._meter = meter
        self._added = self._spilled = 0
        self._held: list[NDArray[Any]] = []
        self._runs: list[Values] = []
        """For each run in `_entries`, where each range of hashes begins, and where the last one ends."""
        with on_temporary_disk():
            self._entries, self._answers = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._entries.close()
        self._answers.close()

    def add(self, hashes: Hashes, values: ArrayLike) -> range:
        """Add an entry for each hash, and return their places, which `answers` takes."""
        entries, places = np.empty(len(hashes), _ENTRY), range(self._added, self._added + len(hashes))
        entries["high"], entries["low"], entries["value"] = hashes["high"], hashes["low"], values
        entries["place"] = np.arange(places.start, places.stop)
        self._held.append(entries)
        self._added = places.stop
        if self._added - self._spilled >= _ENTRIES_IN_MEMORY:
            self._spill()
        self._meter.beat()
        return places

    def exchange(self) -> None:
        self._spill()
        rounds = min(math.ceil(max(self._group.all_gather(self._added)) / _ENTRIES_IN_MEMORY), 2**_RANGE_BITS)
        for first, stop in pairwise(np.linspace(0, 2**_RANGE_BITS, rounds + 1, dtype=int)):
            self._exchange(self._read(first, stop))
            self._meter.beat()
        self.most_repeated = _most([each for theirs in self._group.all_gather(self.most_repeated) for each in theirs])

    def answers(self, places: range) -> tuple[Values, Values]:
        """Return the entries' own values, and for each the least value under its hash."""
        with on_temporary_disk():
            data = os.pread(self._answers.fileno(), len(places) * _ANSWER.itemsize, places.start * _ANSWER.itemsize)
        answers = np.frombuffer(data, _ANSWER)
        return answers["value"], answers["least"]

    def _spill(self) -> None:
        entries, self._held = np.concatenate([np.empty(0, _ENTRY), *self._held]), []
        ranges = (entries["high"] >> (64 - _RANGE_BITS)).astype(np.uint16)
        self._runs.append(self._spilled + np.cumsum([0, *np.bincount(ranges, minlength=2**_RANGE_BITS)]))
        with on_temporary_disk():
            self._entries.write(entries[np.argsort(ranges, kind="stable")].tobytes())
            # Zeros claim the room now, since a full disk would kill a process that writes through a memory map.
            self._answers.write(bytes(len(entries) * _ANSWER.itemsize))
            self._entries.flush()
            self._answers.flush()
        self._spilled = self._added

    def _read(self, first_range: int, stop_range: int) -> NDArray[Any]:
        spans = (run[[first_range, stop_range]] * _ENTRY.itemsize for run in self._runs)
        with on_temporary_disk():
            data = b"".join(os.pread(self._entries.fileno(), stop - start, start) for start, stop in spans)
        return np.frombuffer(data, _ENTRY)

    def _exchange(self, entries: NDArray[Any]) -> None:
        """Only a rank's totals travel, so a hash that is in most rows does not swamp its owner."""
        group = self._group
        totals, total_of_entry = _totals(entries, np.ones(len(entries), np.int64))
        owners = (totals["low"] % group.size).astype(np.int64)
        by_owner = np.argsort(owners, kind="stable")
        parts = group.all_to_all(np.split(totals[by_owner], np.cumsum(np.bincount(owners, minlength=group.size))[:-1]))
        received = np.concatenate(parts)
        owned, owned_of_received = _totals(received, received["count"])
        self._note_repeats(owned[owned["count"] > 1])
        replies = np.split(owned["value"][owned_of_received], np.cumsum(list(map(len, parts)))[:-1])
        totals["value"][by_owner] = np.concatenate(group.all_to_all(replies))
        if len(entries):
            answers = np.memmap(self._answers, _ANSWER, "r+")
            answers["value"][entries["place"]] = entries["value"]
            answers["least"][entries["place"]] = totals["value"][total_of_entry]

    def _note_repeats(self, totals: NDArray[Any]) -> None:
        top = totals[np.lexsort((totals["value"], -totals["count"]))[:_MOST_REPEATED]]
        self.most_repeated = _most([*self.most_repeated, *map(Repeat, top["count"].tolist(), top["value"].tolist())])


def _totals(entries: NDArray[Any], counts: Values) -> tuple[NDArray[Any], Values]:
    """Return each distinct hash with its least value and its count, and for each entry the index of its total."""
    order = np.lexsort((entries["low"], entries["high"]))
    high, low = entries["high"][order], entries["low"][order]
    is_first = np.ones(len(order), bool)
    is_first[1:] = (high[1:] != high[:-1]) | (low[1:] != low[:-1])
    starts = np.flatnonzero(is_first)
    totals, total_of_entry = np.empty(len(starts), _TOTAL), np.empty(len(order), np.int64)
    totals["high"], totals["low"] = high[starts], low[starts]
    totals["value"] = np.minimum.reduceat(entries["value"][order], starts)
    totals["count"] = np.add.reduceat(counts[order], starts)
    total_of_entry[order] = np.cumsum(is_first) - 1
    return totals, total_of_entry


def _most(repeats: list[Repeat]) -> list[Repeat]:
    return sorted(repeats, key=lambda repeat: (-repeat.entries, repeat.least))[:_MOST_REPEATED]
