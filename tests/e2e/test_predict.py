"""`predict` and the fields' tasks through the service: the SDK, the command, uploads, a pipeline and a lost rank."""

import json
import os
import signal
from collections import Counter

import pytest

import muster
from tests.support.jobs import numbers_table, scripted
from tests.support.tiny_heads import save_bert
from tests.support.waiting import until
from tests.workers.tasks.test_detection import scene


@pytest.mark.model_libraries
def test_the_command_embeds_texts_and_saves_no_two_jobs_shards_together(client, command, tmp_path):
    save_bert(tmp_path / "model")
    (data := tmp_path / "texts.csv").write_text("id,text\n7,a b\n8,c\n9,d e f\n")
    arguments = ["predict", f"hf:{tmp_path}/model", "--task", "feature-extraction", "--data", data, "--keep", "id"]
    arguments += ["--task-arg", "normalize=true", "--batch-size", 2, "-n", 2, "--save", tmp_path / "out"]
    job = client.job(json.loads(command(*arguments, "--json").stdout)["id"])
    table = job.predictions()
    assert table["id"].to_pylist() == ["7", "8", "9"]
    assert [sum(each**2 for each in row) for row in table["embedding"].to_pylist()] == pytest.approx([1, 1, 1])
    assert "First predictions" in (tmp_path / "out/report.html").read_text()
    (tmp_path / "out/predictions/00001.parquet").rename(tmp_path / "out/predictions/00002.parquet")
    with pytest.raises(muster.MusterError, match="would pass for a part of it"):
        job.save_artifacts(tmp_path / "out")


def test_a_killed_job_resumes_fills_its_bucket_and_feeds_the_next(s3_service, tmp_path):
    client, journal, gate = s3_service.client, tmp_path / "journal", tmp_path / "gate"
    data, output = numbers_table(tmp_path, 96), f"s3://{s3_service.bucket}/{tmp_path.name}"
    held = scripted(data, journal=journal, gate=gate, hold_from=48)
    job = client.predict(**held, keep=["text", "label"], output=output, workers=2)
    following = client.evaluate(**scripted(job), columns={"input": "text"}, workers=1)
    until(lambda: all(f"Unit {unit} done" in job.logs() for unit in range(3)))
    os.kill(job.refresh().ranks[1].pid, signal.SIGKILL)
    until(lambda: job.refresh().attempt == 2)
    gate.touch()
    assert following.wait(120).result.metrics["accuracy"] == 86 / 96
    assert Counter(map(int, journal.read_text().split())) == Counter(range(96))
    assert job.refresh().result.dataset == output
    again = client.predict(**scripted(output), keep=["text", "label"], columns={"input": "text"}, workers=1).wait(120)
    assert again.result.predictions_sha256 == job.result.predictions_sha256


def test_cocos_json_and_its_images_are_uploaded_apart(service, tmp_path):
    params, _, expected = scene(tmp_path)
    with service.member("read", "submit", "code").client as client:
        job = client.evaluate(**params, task_args={"images": tmp_path / "val2017"}, workers=2).wait(120)
        assert job.params["task_args"]["images"].startswith("upload://")
        assert job.result.metrics == expected
        assert client.compare(job, job).metrics["map"].difference == 0
        assert len(job.samples(wrong=True)) == job.predictions()["correct"].to_pylist().count(False)
