"""Ended jobs on a real MLflow server, which is not there yet while they run."""

import pytest

from muster_service.controllers.mlflow_runs import Runs
from tests.support.jobs import numbers_table, scripted
from tests.support.reports import HOSTILE
from tests.support.servers import mlflow_server
from tests.support.waiting import until

TRAINING = """
from muster_workers import rank

def main(lr, api_key):
    for step in range(1500):
        rank.log(step, loss=lr / (step + 1), **{"../pass@1": float("nan")})
    return {"val_loss": lr}
"""


def test_ended_jobs_appear_once_after_an_outage_that_they_did_not_notice(s3_service, tmp_path):
    member, code = s3_service.member("read", "submit", "code"), tmp_path / "training.py"
    code.write_text(TRAINING)
    program = {"code": code, "entrypoint": "training:main", "kwargs": {"api_key": "Zr2Lm9Vb4Nc8"}}
    job = {"kind": "run", "params": program, "resources": {"workers": 1}}
    sweep = member.client.sweep(job, {"params.kwargs.lr": [0.5, 0.25]}, "val_loss").wait(120)
    params = scripted(numbers_table(tmp_path, 40)) | {"slices": ["label"], "labels": {"team": "a"}}
    evaluation = member.client.evaluate(**params, name=HOSTILE, workers=1).wait(120)
    cancelled = member.client.netcheck(workers=999).cancel()
    best = member.client.job(sweep.result.best.job)
    assert sweep.result.best.metrics == {"val_loss": 0.25, "loss": 0.25 / 1500, "../pass@1": None}

    def runs():
        experiment = mlflow.get("experiments/get-by-name", params={"experiment_name": f"muster/{member.owner}"}).json()
        wanted = {"experiment_ids": [experiment["experiment"]["experiment_id"]]} if "experiment" in experiment else {}
        found = mlflow.post("runs/search", json=wanted).json().get("runs", [])
        return [
            run["info"] | {part: {each["key"]: each["value"] for each in own} for part, own in run["data"].items()}
            for run in found
        ]

    with mlflow_server(tmp_path, s3_service.mlflow_port) as mlflow:
        until(lambda: [run["status"] != "RUNNING" for run in runs()] == [True] * 5, timeout=200)
        Runs(mlflow).export(best.info, {"loss": [(0, 0.25)]}, best.page_url)  # as after a crash in mid-export
        by_job = {run["tags"]["muster.job_id"]: run for run in runs()}
        assert (len(runs()), by_job.keys()) == (5, {job.id for job in member.client.jobs()})
        run, of_best = by_job[evaluation.id], by_job[best.id]
        curve = mlflow.get("metrics/get-history", params={"run_id": of_best["run_id"], "metric_key": "loss"}).json()
    assert (run["run_name"], run["status"], by_job[cancelled.id]["status"]) == (HOSTILE, "FINISHED", "KILLED")
    assert (run["params"]["model"], run["params"]["batch_size"], run["tags"]["label.team"]) == (
        params["model"],
        "16",
        "a",
    )
    assert [run["metrics"][name] for name in ("accuracy", "accuracy/label/0", "samples")] == [0.9, 0.8, 40]
    assert (run["metrics"]["accuracy/low"], run["metrics"]["accuracy/high"]) == evaluation.result.intervals["accuracy"]
    assert run["tags"]["muster.url"] == evaluation.page_url
    assert {each["step"]: each["value"] for each in curve["metrics"]} == pytest.approx(
        {step: 0.25 / (step + 1) for step in range(1500)}
    )
    assert (len(curve["metrics"]), of_best["metrics"]["_/pass_at_1"]) == (1500, "NaN")
    assert (of_best["params"]["kwargs.api_key"], of_best["tags"]["mlflow.parentRunId"]) == (
        "***",
        by_job[sweep.id]["run_id"],
    )
    assert "Zr2Lm9Vb4Nc8" not in str(by_job)
