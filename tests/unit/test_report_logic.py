from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix

from muster.wire.redaction import Redactor
from muster_workers.gang.history import History
from muster_workers.kinds.analyze.report import parts_of
from muster_workers.kinds.evaluate.confusion import Confusion
from muster_workers.meter import Reading
from muster_workers.reports import blocks, plot
from muster_workers.reports.numbers import short
from tests.support.reports import HOSTILE, Report, a_job


def test_every_text_stays_text_and_loses_its_secrets():
    text = f"{HOSTILE} open-sesame"
    every = [
        blocks.Figures(text, {text: text}, note=text),
        blocks.Table(text, [[text]], [text]),
        blocks.Bars(text, [(text, 1)], [text, text]),
        blocks.Intervals(text, [(text, 0.5, (0, 1))], [text]),
        blocks.Matrix(text, [text], [[1]], [1]),
        blocks.Lines(text, {text: [(1, 1)], "other": [(2, 0)]}, "count", "count"),
        blocks.Pictures(text, [blocks.Picture(b"", [text])]),
        blocks.Drawing(text, HOSTILE.encode()),
        blocks.Text(text, text),
    ]
    assert {type(block) for block in every} == set(blocks.Block.__subclasses__())
    job = a_job(name=text, params={"model": text}, error={"code": text, "message": text, "traceback": text})
    report = Report(every, job, text, Redactor(["open-sesame"]))
    assert report.text.count(f"{HOSTILE} ***") > 20
    assert "open-sesame" not in report.text


def test_a_huge_request_and_log_leave_a_small_report():
    job = a_job(params={"urls": ["x" * 8000] * 100_000})
    report = Report([blocks.Table("Long", [[number] for number in range(5000)])], job, "line\n" * 10**6 + "last\n")
    assert len(report.text) < 60_000
    assert [words for words in ("99,980 more", "And 4,900 more", "last") if words not in report.text] == []


@pytest.mark.parametrize(
    ("number", "unit", "text"),
    [
        (4_089_184_256, "count", "4.09 G"),
        (999_600, "count", "1 M"),
        (872, "count", "872"),
        (0, "bytes", "0 B"),
        (1_500_000, "bytes", "1.5 MB"),
        (0.00099999, "seconds", "1 ms"),
        (0.00002, "seconds", "20 µs"),
        (3725, "seconds", "1:02:05"),
    ],
)
def test_numbers_read_well(number, unit, text):
    assert short(number, unit) == text


@given(st.lists(st.tuples(st.floats(1e-3, 1e12), st.just(0) | st.floats(1e-6, 1e12)), min_size=1), st.booleans())
def test_a_plot_keeps_every_point_inside_and_in_order(points, logarithmic):
    drawn = plot.plot(blocks.Lines("", {"": points}, "bytes", "bytes", logarithmic))
    assert all(plot.LEFT <= x <= plot.RIGHT and plot.TOP <= y <= plot.BOTTOM for x, y in drawn.series[""])
    assert all(before[0] <= after[0] for before, after in pairwise(drawn.series[""]))
    assert 2 <= len(drawn.y_ticks) <= 7


@given(
    st.dictionaries(st.lists(st.sampled_from([*"abcdefgh0123456789"]), max_size=4).map(".".join), st.integers(0, 99))
)
def test_a_models_parts_are_few_and_add_up(macs):
    parts = parts_of([{"name": name, "own_macs": own, "own_parameters": 1} for name, own in macs.items()])
    assert len(parts) <= 28
    assert (sum(part[1] for part in parts), sum(part[2] for part in parts)) == (sum(macs.values()), len(macs))


@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), min_size=1))
def test_the_part_of_a_matrix_that_is_shown_is_scikit_learns(pairs):
    labels, predictions = np.array(pairs).T
    classes, counts, totals = Confusion(labels, predictions, 30, None).most_confused(5)
    whole = confusion_matrix(labels, predictions, labels=range(30))
    assert (counts, totals) == (whole[np.ix_(classes, classes)].tolist(), whole[classes].sum(1).tolist())
    np.fill_diagonal(whole, 0)
    assert whole[np.ix_(classes, classes)].max() == whole.max()


def test_a_long_jobs_history_stays_short_and_leaves_out_reused_work():
    history = History()
    for second in range(50_000):
        reused = 1000 * (second > 20)
        history.note(second, Reading(3 * second + reused, reused, 10 * second, total=10**6, unit="files"))
    files, fetched = (lines.series[""] for lines in history.report())
    assert (len(files) <= 160, files[-1][0] > 49_000) == (True, True)
    assert ({speed for _, speed in files}, {speed for _, speed in fetched}) == ({3}, {10})
