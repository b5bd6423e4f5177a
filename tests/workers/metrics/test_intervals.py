"""Each method against a formula, and a quick look at coverage. benchmarks/interval_coverage.py takes the long one."""

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from benchmarks import interval_coverage
from benchmarks.populations import POPULATIONS, metrics_of
from muster_workers.metrics.intervals import difference, estimate


def mean_of(values, counts=None):
    return metrics_of("custom", pa.table({"value": values}), counts)["value"]


def estimated(values, resamples=1000):
    return estimate(mean_of(values), len(values), 0, resamples)


@pytest.mark.parametrize(("hits", "samples"), [(794, 872), (20, 20), (0, 1), (1, 10_000)])
def test_a_share_has_the_exact_binomial_interval_however_it_is_written(hits, samples):
    holds, expected = np.arange(samples) < hits, stats.binomtest(hits, samples).proportion_ci(method="exact")
    for values in (holds, holds.astype(int), holds.astype(np.float32), [*holds.tolist(), None, None]):
        assert estimated(values, 0) == (hits / samples, pytest.approx(expected), "Clopper-Pearson", None)


@pytest.mark.parametrize("samples", [20, 1000])
def test_the_interval_of_scores_is_that_of_drawing_gaffkes_bounds(samples):
    rng = np.random.default_rng(0)
    scores = rng.beta(5, 0.5, samples)
    weights = rng.dirichlet(np.ones(samples + 1), 5000)
    low, high = np.quantile(weights @ [*scores, 0], 0.025), np.quantile(weights @ [*scores, 1], 0.975)
    assert estimated(scores).interval == pytest.approx((low, high), abs=(high - low) / 25)


@pytest.mark.parametrize("scale", [1e-150, 1, 1e150])
def test_a_mean_of_many_has_nearly_the_normal_interval_at_any_scale(scale):
    values = np.random.default_rng(1).normal(3, 2, 50_000)
    reach = 1.96 * values.std() / len(values) ** 0.5
    low, high = np.array(estimated(values * scale).interval) / scale - values.mean()
    assert (low, high) == pytest.approx((-reach, reach), rel=0.03)


def test_twenty_right_answers_leave_room_for_mistakes():
    labels = np.arange(20) % 2
    table = pa.table({"label": labels, "prediction": labels, "loss": np.full(20, 1e-4), "margin": 18.4 * labels - 9.2})
    found = {name: estimate(each, 20, 0, 1000) for name, each in metrics_of("text-classification", table).items()}
    assert list(found) == ["accuracy", "macro_f1", "log_loss", "roc_auc"]
    # A model that is wrong 17% of the time gets 20 right once in 40 tries, as one that misranks 31% of a class does 10.
    assert found["accuracy"].interval == pytest.approx((0.025 ** (1 / 20), 1))
    assert found["macro_f1"].interval == pytest.approx((0.025 ** (1 / 20), 1), abs=0.01)
    assert found["roc_auc"].interval == pytest.approx((0.025 ** (1 / 10), 1), abs=0.015)
    assert found["log_loss"].interval[1] == pytest.approx((1 - 0.025 ** (1 / 20)) * -np.log(1e-4), rel=0.02)


@pytest.mark.parametrize("samples", [20, 100_000])
def test_a_difference_of_shares_leaves_out_0_exactly_where_mcnemars_test_does(samples):
    for gains in range(15):
        for losses in range(min(gains, 5) + 1):
            counts = np.array([gains, losses, samples - gains - losses])
            gap = difference(mean_of([False, True, True], counts), mean_of([True, False, True], counts))
            is_significant = gains > 0 and stats.binomtest(gains, gains + losses).pvalue <= 0.05
            assert (gap.interval[0] > 0, gap.interval[1] > 0) == (is_significant, True)


@pytest.mark.parametrize("changed", [0, 3])
def test_a_difference_of_means_in_a_few_samples_proves_nothing(changed):
    before = np.random.default_rng(0).exponential(40, 1000)
    low, high = difference(mean_of(before), mean_of(before + 25 * (np.arange(1000) < changed))).interval
    assert low < 0 < high


def test_a_steady_gain_shows_although_the_values_vary_far_more():
    rng = np.random.default_rng(0)
    before = rng.normal(1000, 300, 30)
    low, high = difference(mean_of(before), mean_of(before + rng.normal(1, 0.2, 30))).interval
    assert 0.5 < low < 1 < high < 1.5


def test_a_constant_is_not_taken_for_certain():
    low, high = estimated([5] * 20).interval
    assert low == pytest.approx(5 * 0.025 ** (1 / 20), rel=0.01)
    assert high > 5


@pytest.mark.parametrize("tokens", [[900], [900, 0]])
def test_one_document_gives_no_interval(tokens):
    lengths = dict.fromkeys(["tokens", "words", "bytes"], tokens)
    table = pa.table(lengths | {"log_likelihood": np.multiply(tokens, -2.1)})
    metric = metrics_of("language-modeling", table)["token_perplexity"]
    assert estimate(metric, len(tokens), 0, 1000) == (pytest.approx(np.exp(2.1)), None, None, None)
    assert difference(metric, metric) == (0, None, None, None)


def test_what_is_undefined_or_turned_off_has_no_interval():
    assert estimated(pa.array([None, None], pa.float64())) == estimated([1.0, np.inf]) == (None, None, None, None)
    assert estimated([1.0, 4.0], resamples=0) == estimated([2.5, None]) == (2.5, None, None, None)
    assert estimate(lambda rows: rows.mean(axis=1), 4, 0, 0) == (1.5, None, None, None)


@pytest.mark.parametrize("samples", [500, 50_000])
def test_a_functions_interval_is_near_the_normal_one_and_repeats(samples):
    values = np.random.default_rng(1).normal(3, 2, samples)
    first, again, other = (estimate(lambda rows: values[rows].mean(1), samples, seed, 200) for seed in (0, 0, 1))
    reach = 1.96 * values.std() / samples**0.5
    assert first.interval == pytest.approx((values.mean() - reach, values.mean() + reach), abs=reach / 2)
    assert first == again != other


def test_a_function_of_a_rare_event_gets_room_for_more_or_no_interval():
    def rate_of(events):
        return estimate(lambda rows: (rows < events).mean(axis=1), 50_000, 0, 200).interval

    exact = stats.binomtest(1, 50_000).proportion_ci(method="exact")
    low, high = rate_of(1)
    assert 0 <= low <= exact.low < exact.high <= high < 1.5 * exact.high
    assert rate_of(0) is None


def test_a_function_keeps_to_a_limit_only_if_single_samples_do():
    def high_end(values):
        return estimate(lambda rows: np.array(values)[rows].mean(axis=1), 20, 0, 200).interval[1]

    assert high_end([1] * 19 + [0]) == 1 < high_end([0.9] * 19 + [1.4])


@pytest.mark.parametrize(
    ("name", "samples"),
    [
        ("2 classes apart, 1% mislabelled, overconfident", 20),
        ("200 classes by Zipf's law, the rare ones harder", 1000),
        ("B rights 0.003% of A's answers", 100_000),
        ("log-normal, sigma 1", 20),
        ("documents, lengths with sigma 2", 20),
    ],
)
def test_intervals_cover_the_truth_in_hard_cases(name, samples):
    cells = interval_coverage.simulated(POPULATIONS[name](), samples, 200)
    assert {key: cell for key, cell in cells.items() if cell.coverage < 0.93 or cell.given < 1} == {}
