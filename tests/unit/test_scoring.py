import math

import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from muster_workers.failures import BadInput
from muster_workers.kinds.evaluate import scores
from muster_workers.kinds.evaluate.labels import class_indices, could_be_indices
from muster_workers.models.cache import ModelCache
from muster_workers.models.classifier import Classifier


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        (["1", "0", "1.0"], None, [1, 0, 1]),
        (["positive", "NEGATIVE", "1"], ["NEGATIVE", "POSITIVE"], [1, 0, 1]),
        (["Tinca tinca", "great_white"], ["tench, Tinca tinca", "great white, shark"], [0, 1]),
        (["cardigan", "Cardigan"], ["Cardigan", "cardigan"], [1, 0]),
        (["1", "2.0"], ["1", "2"], [0, 1]),
        (["0", "1"], ["1", "2"], [0, 1]),
    ],
)
def test_labels_are_indices_or_names(labels, classes, expected):
    assert list(class_indices(labels, classes, 2).values()) == expected


@pytest.mark.parametrize(
    ("labels", "classes", "words"),
    [
        (["2"], None, "no class '2'. Labels are 0 to 1"),
        (["-1"], None, "no class '-1'"),
        (["0.5"], None, "no class '0.5'"),
        (["postive"], ["negative", "positive"], "did you mean 'positive'"),
        (["crane"], ["crane", "crane"], r"fits the classes \[0, 1\]"),
        (["0", "2"], ["1", "2"], "no class '2'"),
        (["0"], ["a", "b", "c"], "names 3 classes, but gives 2"),
    ],
)
def test_a_label_that_the_model_lacks_is_never_scored(labels, classes, words):
    with pytest.raises(BadInput, match=words):
        class_indices(labels, classes, 2)


def test_labels_with_two_readings_are_noticed():
    def doubtful(*labels):
        return could_be_indices(class_indices(labels, ["1", "2", "3"], 3), 3)

    assert [doubtful("1", "2"), doubtful("1", "3"), doubtful("0", "1")] == [True, False, False]


@st.composite
def scored_samples(draw):
    classes = draw(st.sampled_from([2, 3, 7]))
    logits = st.lists(st.integers(-60, 60).map(float), min_size=classes, max_size=classes)
    return classes, draw(st.lists(st.tuples(st.integers(0, classes - 1), logits), min_size=1, max_size=30))


@given(scored_samples(), st.integers(1, 8))
def test_metrics_follow_their_definitions_at_any_batch_size(drawn, batch_size):
    classes, samples = drawn
    tables = []
    for start in range(0, len(samples), batch_size):
        labels, logits = zip(*samples[start : start + batch_size], strict=True)
        places = list(range(start, start + len(labels)))
        tables.append(scores.score_batch(places, [""] * len(labels), labels, torch.tensor(logits).double()))

    ranked = [(label, sorted(range(classes), key=lambda each: -row[each])) for label, row in samples]
    pairs = [(label, order[0]) for label, order in ranked]
    present = [each for pair in pairs for each in pair]
    expected = {
        "accuracy": sum(label == guess for label, guess in pairs) / len(samples),
        "top5_accuracy": sum(label in order[:5] for label, order in ranked) / len(samples),
        "macro_f1": sum(2 * pairs.count((c, c)) / present.count(c) for c in set(present)) / len(set(present)),
        "log_loss": sum(math.log(sum(map(math.exp, row))) - row[label] for label, row in samples) / len(samples),
    }
    if classes == 2:
        no, yes = ([row[1] - row[0] for label, row in samples if label == side] for side in (0, 1))
        wins = [(a > b) + (a == b) / 2 for a in yes for b in no]
        expected["roc_auc"] = sum(wins) / len(wins) if wins else None
    assert scores.metrics(pa.concat_tables(tables), classes) == pytest.approx(expected)


def test_the_model_cache_drops_what_was_used_longest_ago():
    cache = ModelCache(limit_bytes=1000)

    def was_cached(key, floats=100):
        return cache.get(key, lambda: Classifier(torch.nn.Linear(floats, 1, bias=False), str, None))[1]

    assert [was_cached(key) for key in "abacab"] == [False, False, True, False, True, False]
    assert [was_cached("too large", 251), was_cached("too large", 251), was_cached("a")] == [False, False, True]
