"""What holds for each task, in `evaluate` and in `predict`."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

from muster.wire.kinds.evaluate import EvaluateResult
from muster.wire.tasks import BUILT_IN_TASKS
from muster_service.reports.comparison import Job, compare
from muster_workers.inference import kind
from tests.support.models import on_device
from tests.support.reports import Report
from tests.support.task_examples import ROWS, example_of

CODE = Path(on_device.__file__)
OF_FIELDS = ["text-retrieval", "sentence-similarity", "question-answering", "token-classification"]
OF_FIELDS += ["object-detection", "automatic-speech-recognition"]


def as_job(ended):
    return Job(ended.id, EvaluateResult.model_validate(ended.result), ended.read("predictions.parquet"))


@pytest.mark.parametrize("task", OF_FIELDS)
def test_one_worker_and_three_agree_and_can_be_compared(ranks, tmp_path, task):
    spec = BUILT_IN_TASKS[task]
    params = example_of(spec, tmp_path, CODE)
    one, three = (ranks.succeed("evaluate", ranks=count, **params) for count in (1, 3))
    assert all(three.done_by_rank)
    assert one.artifacts.keys() == {"predictions.parquet"}
    assert one.read("predictions.parquet") == three.read("predictions.parquet")
    assert one.result | {"samples_per_s": 0} == three.result | {"samples_per_s": 0}
    for name in spec.metrics:
        low, high = one.result["intervals"][name]
        assert low <= one.result["metrics"][name] <= high
    other = ranks.succeed("evaluate", **params, dtype="bfloat16")
    compared = compare(spec, as_job(one), as_job(other), 5)
    assert {name: (each.a, each.b) for name, each in compared.metrics.items()} == {
        name: (one.result["metrics"][name], other.result["metrics"][name]) for name in spec.metrics
    }
    assert all(each.interval[0] <= each.difference <= each.interval[1] for each in compared.metrics.values())
    retry = ranks.succeed("evaluate", **params, retry_of=three)
    assert retry.result["predictions_sha256"] == one.result["predictions_sha256"]


@pytest.mark.parametrize("task", [name for name, spec in BUILT_IN_TASKS.items() if "predict" in spec.kinds])
def test_predict_needs_no_labels_and_gives_the_same_bytes_on_three_workers(ranks, tmp_path, task):
    spec = BUILT_IN_TASKS[task]
    params = example_of(spec, tmp_path, CODE)
    scored = ranks.succeed("evaluate", **params).predictions() if "evaluate" in spec.kinds else None
    if params.get("columns", {}).pop("label", None):
        pq.write_table(pq.read_table(params["data"]).drop_columns("label"), params["data"])
    one, three = (ranks.succeed("predict", ranks=count, **params) for count in (1, 3))
    assert one.hashes() == three.hashes()
    assert one.result["predictions_sha256"] == three.result["predictions_sha256"]
    rows = one.predictions()
    assert [row["index"] for row in rows] == list(range(ROWS))
    assert list(rows[0]) == list(one.result["fields"])
    assert len(Report(one.report).rows["First predictions"]) > 1
    if scored and task != "custom":  # whose batches are padded on the left, and then cut
        answer = "output" if "speech" in task else "prediction"
        for name in {"prediction", "tags", "ranking", "tokens"} & rows[0].keys():
            expected = [row[answer if name == "prediction" else name] for row in scored]
            assert [row[name] for row in rows] == (pytest.approx(expected, abs=1e-5) if "similar" in task else expected)


@pytest.mark.parametrize("task", [name for name, spec in BUILT_IN_TASKS.items() if spec.extra])
def test_a_missing_extra_is_named_with_its_command(ranks, monkeypatch, task):
    spec = BUILT_IN_TASKS[task]
    monkeypatch.setattr(kind, "find_spec", lambda name: name != spec.extra.modules[-1])
    message = ranks.refuse("evaluate", task=task, **next(iter(spec.examples.values())))
    assert f"needs {spec.extra.modules[-1]}," in message
    assert f"pip install '.[server,{spec.extra.name}]'" in message
    root = Path(__file__).parents[3]
    assert f"\n{spec.extra.name} = [" in (root / "pyproject.toml").read_text()
    installs = [line for line in (root / "deploy/Dockerfile").read_text().splitlines() if "[server" in line]
    assert [spec.extra.name in line for line in installs] == [True] * 3
