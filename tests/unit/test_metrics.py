import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from muster_workers.data.parquet import to_parquet
from muster_workers.failures import BadInput
from muster_workers.kinds.evaluate.tasks.classification import scores_of
from muster_workers.kinds.evaluate.tasks.language_modeling import rolling
from muster_workers.metrics.comparison import compare
from muster_workers.metrics.definitions import Share, metrics_of
from muster_workers.metrics.intervals import estimate


@st.composite
def scored_samples(draw):
    classes = draw(st.sampled_from([2, 3, 7]))
    logits = st.lists(st.integers(-9, 9).map(float), min_size=classes, max_size=classes)
    samples = draw(st.lists(st.tuples(st.integers(0, classes - 1), logits), min_size=1, max_size=30))
    draws = st.lists(st.integers(0, len(samples) - 1), min_size=len(samples), max_size=len(samples))
    return *map(np.array, zip(*samples, strict=True)), np.array([range(len(samples)), draw(draws)])


@given(scored_samples())
def test_metrics_match_scikit_learn_on_any_draw(drawn):
    all_labels, all_logits, draws = drawn
    table = pa.table(scores_of(torch.tensor(all_logits), all_labels.tolist()))
    with np.errstate(all="ignore"):
        found = {name: metric(draws) for name, metric in metrics_of("text-classification", table).items()}
    for number, rows in enumerate(draws):
        labels, logits = all_labels[rows], all_logits[rows]
        expected = {
            "accuracy": metrics.accuracy_score(labels, logits.argmax(1)),
            "top5_accuracy": (np.argsort(-logits, kind="stable")[:, :5] == labels[:, None]).any(1).mean(),
            "macro_f1": metrics.f1_score(labels, logits.argmax(1), average="macro"),
            "log_loss": metrics.log_loss(labels, torch.tensor(logits).softmax(1), labels=range(logits.shape[1])),
        }
        if logits.shape[1] == 2:
            expected["roc_auc"] = (
                metrics.roc_auc_score(labels, logits[:, 1] - logits[:, 0]) if len(set(labels)) > 1 else np.nan
            )
        assert {name: values[number] for name, values in found.items()} == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(("right", "samples"), [(794, 872), (10, 10), (0, 1)])
def test_a_shares_interval_is_wilsons(right, samples):
    expected = stats.binomtest(right, samples).proportion_ci(method="wilson")
    assert estimate(Share(np.arange(samples) < right), samples, 0, 0).interval == pytest.approx(expected)


@pytest.mark.parametrize("samples", [500, 200_000])
def test_a_means_interval_is_near_the_normal_one_and_repeats(samples):
    values = np.random.default_rng(1).normal(3, 2, samples)
    first, again, other = (estimate(lambda rows: values[rows].mean(1), samples, seed, 1000) for seed in (0, 0, 1))
    reach = 1.96 * values.std() / samples**0.5
    assert first.interval == pytest.approx((values.mean() - reach, values.mean() + reach), abs=reach / 8)
    assert first == again != other


@given(st.integers(0, 60), st.integers(2, 12), st.data())
def test_rolling_windows_score_each_token_once_with_all_the_context_that_fits(length, window, data):
    windows = rolling(range(length + 1), window, data.draw(st.integers(1, window)))
    assert [token for each in windows for token in each.tokens[-each.scored :]] == list(range(1, length + 1))
    assert all(each.scored < len(each.tokens) == min(window, length) + 1 for each in windows)


def predictions(right, indices=range(400), salt=0):
    logits = torch.tensor([[1.0, 0] if index in right else [0, 1.0] for index in indices]).double()
    own = {
        "index": indices,
        "sample": [f"line {index}" for index in indices],
        "sample_hash": [index + salt for index in indices],
    }
    return to_parquet(pa.table(own | scores_of(logits, [0] * len(indices))))


def test_a_comparison_is_paired():
    files = {"a": predictions(range(2, 200)), "b": predictions([0, 1, *range(6, 220)], range(399))}
    found = compare("text-classification", files, "a", "b", 5)
    gains = np.array([1] * 22 + [-1] * 4 + [0] * 373)
    accuracy, reach = found.metrics["accuracy"], 1.96 * gains.std() / 399**0.5  # unpaired, it would be 0.07
    assert (accuracy.a, accuracy.b, accuracy.difference) == pytest.approx((198 / 399, 216 / 399, 18 / 399))
    assert accuracy.interval == pytest.approx((18 / 399 - reach, 18 / 399 + reach), abs=0.004)
    assert (found.samples, found.right_only_in_a, found.right_only_in_b, len(found.warnings)) == (399, 4, 22, 1)
    assert [(flip.index, flip.right_in, flip.a) for flip in found.flipped[1:3]] == [(1, "b", "1"), (2, "a", "0")]
    with pytest.raises(BadInput, match="different data"):
        compare("text-classification", files | {"b": predictions([], salt=1)}, "a", "b", 5)


def test_a_custom_comparison_has_the_means_and_names_what_it_leaves_out():
    def file(right):
        return to_parquet(
            pa.table({"index": [0, 1], "sample": ["x", "y"], "sample_hash": [0, 1], "right": right, "wer": [1, 3]})
        )

    reported = [{"right": 0.5, "wer": 2.5}, {"right": 1.0, "wer": 2.5}]
    found = compare("custom", {"a": file([True, False]), "b": file([True, True])}, "a", "b", 5, reported)
    assert ({name: each.difference for name, each in found.metrics.items()}, found.flipped[0].sample) == (
        {"right": 0.5},
        "y",
    )
    assert found.warnings[0].endswith(": wer")


def test_macro_f1_lies_well_inside_its_interval_with_many_rare_classes():
    dice = np.random.default_rng(0)
    labels = dice.integers(1000, size=3000)
    guesses = np.where(dice.random(3000) < 0.7, labels, dice.integers(1000, size=3000))
    table = pa.table({"label": labels, "prediction": guesses, "label_rank": labels, "loss": labels})
    value, (low, high) = estimate(metrics_of("image-classification", table)["macro_f1"], 3000, 0, 200)
    assert low + 0.01 < value < high - 0.01
