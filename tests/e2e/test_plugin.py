"""The example plug-in, which the service has installed and its clients have not."""

import ast
import json
import os
import subprocess

import pytest
import torch
import yaml

import muster
from muster.wire.tasks import installed_tasks
from tests.support.installs import ROOT
from tests.support.problems import problem
from tests.support.service import MUSTER
from tests.support.tiny_models import save_language_model

PAIRS = [("abc", "abcd"), ("x", "y"), ("y", "x"), ("hello", "hi"), ("b <i>", "cd"), ("q7", "7q"), ("zz", "a")]


@pytest.fixture
def pairs(tmp_path):
    """Params, and each pair's margin by a plain loop: in all, and for each token."""
    model, tokenizer = save_language_model(tmp_path / "model")
    (tmp_path / "pairs.csv").write_text("id,bad,good\n" + "".join(f"1,{bad},{good}\n" for good, bad in PAIRS))

    def log_likelihoods(text):
        ids = torch.tensor([tokenizer(text)["input_ids"][:-1]])
        with torch.no_grad():
            mean = -float(model(ids, labels=ids).loss)
        return torch.tensor([mean * (ids.size(1) - 1), mean])

    margins = torch.stack([log_likelihoods(good) - log_likelihoods(bad) for good, bad in PAIRS]).T
    return {"model": f"hf:{tmp_path}/model", "task": "minimal-pairs", "data": f"{tmp_path}/pairs.csv"}, *margins


@pytest.mark.model_libraries
def test_it_runs_by_http_sdk_and_command_line_with_its_report_and_a_comparison(service, command, pairs, tmp_path):
    params, whole, per_token = pairs
    assert params["task"] not in installed_tasks()
    body = {"kind": "evaluate", "params": params, "resources": {"workers": 2}}
    first = service.client.job(
        service.http.post("/v1/jobs", json=body | {"params": params | {"batch_size": 1}}).json()["id"]
    )
    second = service.client.evaluate(**params, task_args={"per_token": True}, workers=2)
    for job, margins in ((first, whole), (second, per_token)):
        expected = {"accuracy": float((margins > 0).double().mean()), "margin": float(margins.mean())}
        assert job.wait().result.metrics == pytest.approx(expected, abs=1e-4)
    assert first.result.columns == {"input": "good", "input_pair": "bad"}
    assert first.result.interval_methods == {"accuracy": "Clopper-Pearson", "margin": "Gaffke"}
    report = first.read_artifact("report.html").decode()
    assert ("Worst pairs" in report, "b &lt;i&gt;" in report) == (True, bool(whole[4] <= 0))

    flags = ["--task", params["task"], "--data", params["data"], "--task-arg", "per_token=true", "-n", 2, "--json"]
    third = json.loads(command("evaluate", params["model"], *flags).stdout)
    assert third["result"]["predictions_sha256"] == second.result.predictions_sha256

    flipped = [index for index in range(len(PAIRS)) if (whole[index] > 0) != (per_token[index] > 0)]
    comparison = service.client.compare(first, second)
    assert [flip.index for flip in comparison.flipped] == flipped != []
    assert comparison.metrics["margin"].difference == pytest.approx(float((per_token - whole).mean()), abs=1e-4)
    assert comparison.warnings[0].endswith("`task_args.per_token` is not stated in A and true in B")
    assert "margin" in command("compare", first.id, second.id).stdout

    (tmp_path / "job.yaml").write_text(yaml.dump(body))
    assert "minimal-pairs" in command("submit", tmp_path / "job.yaml", "--dry-run", "--json").stdout


def test_the_service_validates_and_describes_it_from_its_spec(service, pairs, plugin_path):
    params = pairs[0]
    with pytest.raises(muster.BadRequest, match="did you mean 'per_token'"):
        service.client.evaluate(**params, task_args={"per_tokn": True})
    for wrong, words in (
        ({"task": "minimal-pair"}, "did you mean 'minimal-pairs'"),
        ({"stride": 2}, "not for minimal"),
    ):
        assert words in problem(service.http.post("/v1/jobs", json={"kind": "evaluate", "params": params | wrong}), 422)
    schemas = service.http.get("/openapi.json").json()["components"]["schemas"]
    for params, left_out in {"EvaluateParams": "feature-extraction", "PredictParams": "lm-eval"}.items():
        expected = [name for name in installed_tasks() if name != left_out]
        assert schemas[params]["properties"]["task"]["enum"] == [*expected, "minimal-pairs"]
    assert list(schemas["MinimalPairsArgs"]["properties"]) == ["per_token"]
    environment = os.environ | {"PYTHONPATH": str(plugin_path)}
    text = subprocess.check_output([*MUSTER, "evaluate", "--help"], env=environment, text=True)
    assert "--task-arg: per_token" in " ".join(text.partition("minimal-pairs")[2].split())


def test_it_imports_nothing_of_muster_but_the_plugins_module():
    tree = ast.parse((ROOT / "examples/minimal_pairs/muster_minimal_pairs.py").read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert {getattr(node, "module", None) for node in imports} == {"collections.abc", "muster_workers.plugins"}
