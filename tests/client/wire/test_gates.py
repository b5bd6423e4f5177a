"""The directions of metrics, a gate's verdict, and its Markdown."""

from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from muster._text.markdown import literal, markdown_table
from muster.errors import MusterError
from muster.wire.comparisons import Comparison
from muster.wire.metrics import direction_of, main_metric
from muster.wire.tasks import BUILT_IN_TASKS


def compared(interval, better="higher", b=1):
    gap = {"a": 1, "b": b, "difference": 0, "interval": interval, "better": better}
    return Comparison(a="a", b="b", samples=9, metrics={"m": gap}, right_only_in_a=0, right_only_in_b=0, flipped=[])


@pytest.mark.parametrize(
    ("interval", "margin", "finding", "passes_strictly"),
    [
        ((0.01, 0.03), 0, "better", True),
        ((-0.03, -0.01), 0, "worse", False),
        ((-0.03, -0.01), 0.02, "inconclusive", False),
        ((-0.03, -0.01), 0.04, "inconclusive", True),
        ((-0.01, 0.03), 0, "inconclusive", False),
        ((0, 0.03), 0, "inconclusive", True),
    ],
)
def test_a_gate_goes_by_the_interval_in_either_direction(interval, margin, finding, passes_strictly):
    mirrored = -interval[1], -interval[0]
    for comparison, metric in [
        (compared(interval), "m"),
        (compared(mirrored, "lower"), "m"),
        (compared(mirrored), "m:lower"),
    ]:
        lenient, strict = (comparison.verdict(metric, margin=margin, require_no_worse=each) for each in (False, True))
        assert (lenient.finding, lenient.passed, strict.passed) == (finding, finding != "worse", passes_strictly)


def test_a_gate_never_passes_by_accident():
    assert not compared(None, b=None).verdict("m").passed  # as when a model has diverged
    with pytest.raises(MusterError, match="has no interval"):  # as of one long document
        compared(None, b=0).verdict("m")
    with pytest.raises(MusterError, match=":higher or :lower"):
        compared((1, 2), better=None).verdict("m")
    with pytest.raises(MusterError, match="no metric 'n'"):
        compared((1, 2)).verdict("n")
    with pytest.raises(MusterError, match="margin"):
        compared((1, 2)).verdict("m", margin=float("nan"))


def test_every_built_in_metric_but_a_count_has_a_direction_and_usual_names_agree():
    metrics = {(name, each.better) for task in BUILT_IN_TASKS.values() for name, each in task.metrics.items()}
    assert [name for name, better in metrics if direction_of(name) != better] == ["judge"]
    assert [name for name, better in metrics if not better] == ["tokens"]
    named = {
        "pass@10": "higher",
        "mmlu/acc_norm": "higher",
        "gsm8k/exact_match,strict-match": "higher",
        "val_loss": "lower",
    }
    named |= {"fid_score": "lower", "f1_score": "higher", "val_score": "higher", "accuracy_loss": None}
    named |= {"error_rate": "lower", "latency_ms.p50": "lower"} | dict.fromkeys(
        ["accuracy_drop", "no_error", "brier_score", "7", "toxicity_score", "false_match_rate", "tokens_per_byte"]
    )
    assert {name: direction_of(name) for name in named} == named
    assert direction_of("score", stated={"score": "lower"}) == "lower"
    assert main_metric(["size", "loss"], None) == "loss"


class Cells(HTMLParser):
    def __init__(self, markdown):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(MarkdownIt("commonmark", {"html": True}).enable(["table", "strikethrough"]).render(markdown))

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts += [data] * bool(data.strip())


@given(
    st.lists(st.sampled_from([*"`|\\*_ \n[]()!#~&", "<b>", "@team", "a"]), min_size=1).map("".join).filter(str.strip)
)
def test_any_text_stays_the_text_of_one_cell(text):
    read = Cells(markdown_table([("x", "y"), (literal(text), "last")]))
    assert read.texts == ["x", "y", " ".join(text.split()), "last"]
    assert read.tags == {"table", "thead", "tbody", "tr", "th", "td", "code"}
