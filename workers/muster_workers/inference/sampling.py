"""The random samples that `limit` takes.

Each sample gets a random key, and those with the lowest keys are taken, in the data's order. So with one seed, a
larger size keeps the samples of a smaller one.
"""

import heapq
import random
from collections import defaultdict
from collections.abc import Iterable

from muster_workers.interfaces.samples import Sample


def simple_sample(samples: Iterable[Sample], size: int, seed: int) -> list[Sample]:
    """Return a simple random sample. Only `size` samples are in memory at a time."""
    rng = random.Random(seed)
    return _lowest(((rng.random(), sample) for sample in samples), size)


def stratified_sample(samples: Iterable[Sample], size: int, seed: int) -> list[Sample]:
    """Return a random sample in which each label has its share of the data. All samples are in memory at once."""
    rng, by_label = random.Random(seed), defaultdict[str, list[Sample]](list)
    for sample in samples:
        by_label[sample.label].append(sample)
    keyed = []
    for stratum in by_label.values():
        offset, shuffled = rng.random(), sorted(stratum, key=lambda _: rng.random())
        keyed += [((place + offset) / len(stratum), sample) for place, sample in enumerate(shuffled)]
    return _lowest(keyed, size)


def _lowest(keyed: Iterable[tuple[float, Sample]], size: int) -> list[Sample]:
    taken = heapq.nsmallest(size, keyed, key=lambda entry: entry[0])
    return sorted((sample for _, sample in taken), key=lambda sample: sample.number)
