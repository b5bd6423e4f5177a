from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster_workers.inference.sampling import simple_sample, stratified_sample
from muster_workers.interfaces.samples import Sample


def ordered_by_label(*sizes):
    labels = [str(label) for label, size in enumerate(sizes) for _ in range(size)]
    return [Sample(number, "", label, {}) for number, label in enumerate(labels)]


@pytest.mark.parametrize("draw", [simple_sample, stratified_sample])
@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.integers(1, 60), st.integers(0, 2**32 - 1))
def test_a_sample_keeps_the_datas_order_and_is_part_of_a_larger_one(draw, sizes, size, seed):
    data = ordered_by_label(*sizes)
    smaller, larger = ([each.number for each in draw(iter(data), count, seed)] for count in (size, size + 3))
    assert (smaller, len(smaller)) == (sorted(set(smaller)), min(size, len(data)))
    assert set(smaller) <= set(larger)


@pytest.mark.parametrize("draw", [simple_sample, stratified_sample])
def test_every_sample_is_about_as_likely_to_be_taken(draw):
    taken = Counter(each.number for seed in range(2000) for each in draw(ordered_by_label(2, 6, 12), 5, seed))
    assert [taken[number] / 2000 for number in range(20)] == pytest.approx([0.25] * 20, abs=0.04)


@given(st.integers(0, 2**32 - 1))
def test_each_label_gets_its_share(seed):
    taken = Counter(each.label for each in stratified_sample(ordered_by_label(10, 30, 60), 10, seed))
    assert taken == {"0": 1, "1": 3, "2": 6}
