from muster.wire.redaction import Redactor
from muster.wire.samples import ScoredSample
from muster_workers.base import blocks
from tests.support.reports import HOSTILE, Report, a_job


def test_every_text_stays_text_and_loses_its_secrets():
    text = f"{HOSTILE} open-sesame"
    texts = dict.fromkeys(["sample", "task", "prediction", "label", "judge_output"], text)
    sample = ScoredSample(index=0, prompt=text * 50, output=[text] * 2, values={text: text}, cut=[text], **texts)
    every = [
        blocks.Figures(text, {text: text}, note=text),
        blocks.Table(text, [[text]], [text]),
        blocks.Bars(text, [(text, 1)], [text, text]),
        blocks.Intervals(text, [(text, 0.5, (0, 1))], [text], {text: text}),
        blocks.Estimates(text, [blocks.Row(text, 0.5, (0, 1), text, text, text)], (text,) * 3, 0, lists_jobs=True),
        blocks.Trend(text, {text: [blocks.Point(1, 1, (0, 2))], "other": [blocks.Point(2, 0, None)]}),
        blocks.Matrix(text, [text], [[1]], [1]),
        blocks.Lines(text, {text: [(1, 1)], "other": [(2, 0)]}, "count", "count"),
        blocks.Curves(text, {text: [(1, 1)]}),
        blocks.Pictures(text, [blocks.Picture(b"", [text])]),
        blocks.Passages(
            text, [blocks.Passage(text, {text: [blocks.Phrase(text), blocks.Phrase(text, "right", text)]})]
        ),
        blocks.Alignments(text, [(text, [(text, text), (text, ""), ("", text)])]),
        blocks.Samples(text, [sample], 1, 0),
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
