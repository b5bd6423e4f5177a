"""The distributed GROUP BY, beside a dict."""

import hashlib
from collections import Counter
from unittest import mock

import numpy as np
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from muster_workers.base.meter import Meter
from muster_workers.distributed import group_by
from muster_workers.distributed.group import Group


def hashed(key):
    """Return hashes of which some share their first half, and some their second."""
    return b"".join(hashlib.sha256(bytes([half])).digest()[:8] for half in divmod(key, 4))


def grouped(batches_by_rank, in_memory):
    group = object.__new__(Group)  # The harness has formed the process group.
    group.rank, group.size, group._meter = dist.get_rank(), dist.get_world_size(), Meter()
    with mock.patch.object(group_by, "_ENTRIES_IN_MEMORY", in_memory), group_by.GroupBy(group, Meter()) as groups:
        places = [
            groups.add(np.frombuffer(b"".join(hashed(key) for key, _ in batch), group_by.HASH), [n for _, n in batch])
            for batch in batches_by_rank[group.rank]
        ]
        groups.exchange()
        return [[each.tolist() for each in groups.answers(batch)] for batch in places], groups.most_repeated


BATCHES = st.lists(st.lists(st.tuples(st.integers(0, 40), st.integers(-(2**62), 2**62)), max_size=30), max_size=4)


@settings(max_examples=30)
@given(st.lists(BATCHES, min_size=1, max_size=3), st.integers(3, 50))
def test_each_entry_gets_the_least_value_under_its_hash(ranks, batches_by_rank, in_memory):
    entries = [entry for batches in batches_by_rank for batch in batches for entry in batch]
    least, counts = dict(sorted(entries, reverse=True)), Counter(key for key, _ in entries)
    repeats = sorted(((count, least[key]) for key, count in counts.items() if count > 1), key=lambda r: (-r[0], r[1]))
    expected = [
        ([[[value for _, value in batch], [least[key] for key, _ in batch]] for batch in batches], repeats[:10])
        for batches in batches_by_rank
    ]
    assert ranks.call(grouped, batches_by_rank, in_memory, ranks=len(batches_by_rank)) == expected
