from muster.cli import display, rankings
from muster.wire.comparisons import Comparison
from tests.support.nearly_perfect import NEARLY_PERFECT
from tests.support.reports import HOSTILE, a_job


def test_the_command_line_says_how_an_evaluation_was_scored(capsys):
    display.print_job(a_job(kind="evaluate", result=NEARLY_PERFECT.model_dump(mode="json")), None)
    gap = {
        "a": 0.999961,
        "b": 0.999964,
        "difference": 3e-6,
        "interval": (-1e-6, 9e-6),
        "p_value": 0.25,
        "interval_method": "paired Gaffke",
    }
    counts = {"samples": 10**6, "right_only_in_a": 0, "right_only_in_b": 3}
    rankings.print_comparison(Comparison(a="a", b="b", metrics={"accuracy": gap}, flipped=[], **counts))
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert lines >= {
        "metrics.accuracy 0.999996 (0.99999 to 0.999999) Clopper-Pearson",
        "metrics.loss 12,345.3 (12,345.2 to 12,345.4)",
        f"columns.input {HOSTILE}",
        "provenance.weights_key state_dict_ema",
        "provenance.preprocessing.size 224 224",
        "accuracy 0.999961 0.999964 +3e-06 (-1e-06 to +9e-06) 0.25 paired Gaffke",
    }
