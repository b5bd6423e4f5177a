"""`slices`, `keep` and `require`, from the data to the result, the report and a comparison."""

import csv
import json
import statistics
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats
from sklearn import metrics

from muster.errors import BadRequest
from muster.wire.kinds.evaluate import EvaluateResult
from muster.wire.tasks import BUILT_IN_TASKS
from muster_service.reports.comparison import Job, compare
from muster_service.reports.comparison_report import comparison_report
from tests.support.jobs import MODELS, scripted
from tests.support.reports import HOSTILE, Report
from tests.support.task_examples import ROWS, example_of

GROUPS = ["g10", "g2", "g2", HOSTILE, "g10", "g2", "g10"] * 20 + [""] * 3


@pytest.fixture
def params(tmp_path):
    with (tmp_path / "data.csv").open("w", newline="") as file:
        rows = [(number, number % 2, group, f"id-{number}", "no") for number, group in enumerate(GROUPS)]
        csv.writer(file).writerows([("text", "label", "group", "id", "margin"), *rows])
    return scripted(str(tmp_path / "data.csv")) | {"columns": {"input": "text"}}


def as_job(ended):
    return Job(ended.id, EvaluateResult.model_validate(ended.result), ended.read("predictions.parquet"))


def test_each_slice_has_scikit_learns_metrics_on_any_number_of_workers(ranks, params):
    asked = {"slices": ["group", "label"], "keep": ["id", "margin", "group"]}
    plain, one, three = (ranks.succeed("evaluate", **params | each) for each in ({}, asked, asked | {"ranks": 3}))
    assert one.read("predictions.parquet") == three.read("predictions.parquet")
    assert one.result["slices"] == three.result["slices"]
    for name in ("metrics", "intervals", "predictions_sha256", "provenance"):
        assert one.result[name] == plain.result[name]
    rows, slices = one.predictions(), one.result["slices"]["group"]
    assert [(row["id"], row["group"], row["data_margin"], row["data_label"]) for row in rows] == [
        (f"id-{number}", group, "no", str(number % 2)) for number, group in enumerate(GROUPS)
    ]
    assert {name: (each["samples"], each["small"]) for name, each in slices.items()} == {
        "": (3, True),
        HOSTILE: (20, True),
        "g2": (60, False),
        "g10": (60, False),
    }
    for name, own in slices.items():
        labels, predicted = (
            [row[column] for row in rows if row["group"] == name] for column in ("label", "prediction")
        )
        assert own["metrics"]["accuracy"] == pytest.approx(metrics.accuracy_score(labels, predicted))
        assert own["metrics"]["macro_f1"] == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
        exact = stats.binomtest(round(own["metrics"]["accuracy"] * len(labels)), len(labels)).proportion_ci()
        assert own["intervals"]["accuracy"] == pytest.approx(exact)
    assert one.result["slices"]["label"]["1"]["metrics"]["roc_auc"] is None
    assert one.result["warnings"] == ["Of the 4 slices of 'group', 2 are small, with fewer than 30 samples"]
    shown = Report(one.report).rows["accuracy by group"][1:]
    assert [(row[0], row[-1]) for row in shown] == [("(empty)", "small"), (HOSTILE, "small"), ("g2", ""), ("g10", "")]


def test_a_comparison_has_either_jobs_slices_and_shows_what_was_kept(ranks, params):
    a = ranks.succeed("evaluate", **params, limit=120)
    b = ranks.succeed("evaluate", **params | {"model_args": {"wrong_on": 4}}, slices="group", keep="id")
    found = compare(BUILT_IN_TASKS["text-classification"], as_job(a), as_job(b), 3)
    for name, own in found.slices["group"].items():
        numbers = [number for number in range(120) if GROUPS[number] == name]
        gains = [(number % 10 == 0) - (number % 4 == 0) for number in numbers]
        assert (own.samples, own.small) == (len(numbers), name == HOSTILE)
        assert own.metrics["accuracy"].difference == pytest.approx(statistics.mean(gains))
        assert own.metrics["accuracy"].p_value == pytest.approx(
            stats.binomtest(gains.count(1), len(gains) - gains.count(0)).pvalue
        )
    assert [(each.index, each.context["id"]) for each in found.flipped] == [(4, "id-4"), (8, "id-8"), (10, "id-10")]
    assert {name: each.better for name, each in found.metrics.items()}.items() >= {
        ("accuracy", "higher"),
        ("log_loss", "lower"),
    }
    assert [row[0] for row in Report(list(comparison_report(found, "accuracy"))).rows["accuracy by group"][1:]] == [
        HOSTILE,
        "g2",
        "g10",
    ]


@pytest.mark.parametrize("task", [name for name, spec in BUILT_IN_TASKS.items() if "evaluate" in spec.kinds])
def test_a_slice_of_any_task_scores_as_its_rows_do_alone(ranks, tmp_path, task):
    params = example_of(BUILT_IN_TASKS[task], tmp_path, MODELS / "on_device.py") | {"batch_size": 1}
    if task in ("lm-eval", "text-retrieval"):
        with pytest.raises(BadRequest, match="`keep` and `slices` are not for"):
            ranks.run("evaluate", **params, slices=["half"])
        return
    table = pq.read_table(params["data"])
    pq.write_table(table.append_column("early", pa.array([row < 9 for row in range(ROWS)])), params["data"])
    sliced, alone = (ranks.succeed("evaluate", **params, **each).result for each in ({"slices": "early"}, {"limit": 9}))
    assert sliced["metrics"].keys() == alone["metrics"].keys()
    own = sliced["slices"]["early"]["true"]  # Choices share a pass within a unit, which moves their last digits.
    assert own["metrics"] == pytest.approx(alone["metrics"])
    assert own["intervals"] == {name: pytest.approx(ends) for name, ends in alone["intervals"].items()}


def test_a_kept_column_is_no_metric_of_a_custom_task_and_its_function_scores_each_slice(ranks, tmp_path):
    rows = [{"x": x, "y": x * x % 7, "correct": x < 5, "third": x % 3 or None} for x in range(30)]
    Path(data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    params = {
        "model": "python:own_task:build",
        "code": str(MODELS / "own_task.py"),
        "task": "custom",
        "data": str(data),
    }
    params |= {"entrypoint": "own_task:errors", "metrics_entrypoint": "own_task:overall", "resamples": 20}
    ended = ranks.succeed("evaluate", **params, keep=["x", "correct"], slices=["third"], directions={"close": "higher"})
    assert ended.result["directions"] == {"error": "lower", "close": "higher", "median_error": "lower"}
    for name, remainder in {"": 0, "1": 1, "2": 2}.items():
        errors = [abs(row["x"] - row["y"]) for row in rows[remainder::3]]
        assert ended.result["slices"]["third"][name]["metrics"]["median_error"] == statistics.median(errors)
    found = compare(BUILT_IN_TASKS["custom"], as_job(ended), as_job(ended), 1)
    assert list(found.metrics) == ["error", "close", "even_only", "noise"]


def test_a_column_that_cannot_slice_is_refused_before_any_sample_is_scored(ranks, tmp_path):
    rows = [{"text": str(number), "label": 0, "tags": ["a"]} for number in range(1001)]
    Path(data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    params = scripted(str(data), fault="raise") | {"columns": {"input": "text"}}
    assert "'text', which has more than the limit of 1,000 values" in ranks.refuse("evaluate", **params, slices="text")
    assert "no short text or number" in ranks.refuse("evaluate", **params, slices="tags")
    assert "'tags'" in ranks.refuse("evaluate", **params, slices="tag")


def test_a_job_outside_its_required_range_fails_and_keeps_its_result(ranks, params):
    accuracy = 128 / 143
    assert ranks.succeed("evaluate", **params, require={"accuracy": {"min": accuracy, "max": accuracy}})
    ended = ranks.run(
        "evaluate", **params, require={"accuracy": {"min": 0.9}, "log_loss": {"max": 9}, "top5_accuracy": {"min": 0}}
    )
    assert (ended.error.code, ended.result["metrics"]["accuracy"], len(ended.predictions())) == (
        "check_failed",
        accuracy,
        143,
    )
    assert ended.error.message.startswith(
        f"`accuracy` is {accuracy}, and must be at least 0.9. There is no metric 'top5"
    )
    assert [row[-1] for row in Report(ended.report).rows["Requirements"][1:]] == ["NOT MET", "met", "NOT MET"]
    assert "undefined, and must be" in ranks.refuse(
        "evaluate", "check_failed", **params, limit=1, require={"roc_auc": {"max": 1}}
    )
    for require, message in [
        ({"acuracy": {"min": 1}}, "did you mean 'accuracy'"),
        ({"accuracy": {}}, "needs `min`"),
        ({"accuracy": {"min": 1, "max": 0}}, "above"),
    ]:
        with pytest.raises(BadRequest, match=message):
            ranks.run("evaluate", **params, require=require)
