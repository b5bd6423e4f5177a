from muster.wire.kinds.evaluate import EvaluateParams
from muster_workers.kinds.evaluate.report import report as evaluation_report
from tests.support.nearly_perfect import NEARLY_PERFECT
from tests.support.reports import HOSTILE, Report


def test_an_evaluations_report_says_how_it_was_scored():
    params = EvaluateParams(model="python:a:b", code="/a.py", task="custom", entrypoint="a:c", data="/d")
    rows = Report(list(evaluation_report(NEARLY_PERFECT, params, []))).rows
    assert [row[:4] for row in rows["Metrics"][1:]] == [
        ["accuracy", "0.999996", "0.99999 to 0.999999", "Clopper-Pearson"],
        ["loss", "12,345.3", "12,345.2 to 12,345.4", ""],
        ["roc_auc", "undefined", "", ""],
    ]
    assert rows["Columns read"] == [["input", HOSTILE], ["choices", "a, b"]]
    assert rows["Preprocessing"] == [["size", "224, 224"], ["upright", "yes"]]
    assert ["weights_key", "state_dict_ema"] in rows["Provenance"]
