"""The p-value of a difference, beside SciPy's tests and beside the difference's own interval."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from muster_workers.metrics.classification import MacroF1
from muster_workers.metrics.intervals import difference
from muster_workers.metrics.means import Mean, Perplexity, Share


@given(st.integers(0, 40), st.integers(0, 40), st.integers(2, 500))
def test_two_shares_get_mcnemars_exact_test(gains, losses, alike):
    a, b = (np.array([first] * gains + [not first] * losses + [True] * alike) for first in (False, True))
    found = difference(Share(a, ones := np.ones(len(a))), Share(b, ones))
    assert found.p_value == pytest.approx(stats.binomtest(gains, gains + losses).pvalue if gains + losses else 1)
    assert found.p_value <= 0.05 or found.interval[0] <= 0 <= found.interval[1]


@pytest.mark.parametrize("shift", [0.002, 0.006, -0.01])
def test_many_samples_of_a_mean_give_the_paired_t_tests(shift):
    rng, ones = np.random.default_rng(0), np.ones(200_000)
    a = rng.normal(size=len(ones))
    b = a + shift + (noise := rng.normal(size=len(ones))) - noise.mean()
    expected = stats.ttest_rel(a, b).pvalue
    assert expected <= difference(Mean(a, ones), Mean(b, ones)).p_value <= 1.1 * expected


@given(st.integers(0, 10**6), st.integers(5, 200), st.floats(0, 0.6))
def test_it_is_below_5_percent_just_where_the_interval_leaves_out_0(seed, samples, shift):
    rng, ones = np.random.default_rng(seed), np.ones(samples)
    values, lengths, labels = rng.exponential(size=samples), rng.integers(1, 9, samples), rng.integers(3, size=samples)
    later = values + shift * rng.exponential(size=samples) - 0.1 * rng.random(samples) * values
    guesses = [
        np.where(rng.random(samples) < right, labels, rng.integers(3, size=samples)) for right in (0.3, 0.3 + shift)
    ]
    for a, b in [
        (Mean(values, ones), Mean(later, ones)),
        (Perplexity(values, lengths, ones), Perplexity(later, lengths, ones)),
        [MacroF1(labels, each, ones, 3) for each in guesses],
    ]:
        found = difference(a, b)
        assert (found.p_value < 0.05) == (not found.interval[0] <= 0 <= found.interval[1])
        assert difference(b, a).p_value == pytest.approx(found.p_value, rel=0.2)


def test_equal_values_have_a_p_value_of_1():
    same = Mean(np.arange(9.0), np.ones(9))
    assert difference(same, same).p_value == 1
