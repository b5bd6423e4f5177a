"""What a training run has saved is kept, whatever ends the attempt or the job."""

import io
import json
import os
import runpy
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from sklearn.datasets import load_digits

import muster
from tests.support.browser import chromium
from tests.support.files import write_files
from tests.support.installs import ROOT
from tests.support.jobs import blocking, waits_because
from tests.support.reports import HOSTILE
from tests.support.service import rank_actors
from tests.support.training import Training
from tests.support.waiting import until

ALL_EPOCHS = {f"epoch{epoch}.txt": str(epoch).encode() for epoch in range(1, 5)} | {"out/model.pt": b"two"}
OWN = {"logs.txt", "report.html", "result.json", "metrics.parquet"}


def saved_by(job):
    return {each.name: job.read_artifact(each.name) for each in job.artifacts() if each.name not in OWN}


def losses_of(job):
    return [row["value"] for row in job.read_table("metrics.parquet").to_pylist() if row["name"] == "loss"]


@pytest.mark.parametrize("victim", ["script", "executor", "actor"])
def test_a_run_that_is_killed_after_two_of_four_epochs_ends_with_all_four(service, tmp_path, victim):
    training = Training(service.client, tmp_path, cpus_per_worker=4)  # No other gang fits beside it.
    job, [actor] = training.job, until(lambda: len(found := rank_actors(service)) == 1 and found)
    pids = {"script": training.pid, "executor": job.ranks[0].pid, "actor": actor.pid}
    os.kill(pids[victim], signal.SIGKILL)
    assert (job.wait(120).attempt, saved_by(job)) == (2, ALL_EPOCHS)
    assert (losses_of(job), "resumed at 3 None" in job.logs()) == ([1, 1 / 2, 1 / 3, 1 / 4], True)
    training.assert_nothing_is_left()


def test_a_cancelled_run_saves_in_its_grace_and_its_retry_has_everything(either, tmp_path):
    client = either.client
    training = Training(client, tmp_path, grace_s=200)
    job = training.job
    until(lambda: len(job.artifacts()) == 4)
    assert saved_by(job) == {name: ALL_EPOCHS[name] for name in ("epoch1.txt", "epoch2.txt", "out/model.pt")}
    assert (torch.load(io.BytesIO(job.read_checkpoint())), job.refresh().state) == (2, "running")

    retry = job.cancel().retry()
    assert [(each.name, each.attempt) for each in job.checkpoints()] == [("checkpoint", 1), ("parting", 1)]
    assert (job.refresh().state, job.read_artifact("parting.txt")) == ("cancelled", b"written in its grace")
    assert ("[rank 0] saved" in job.logs(), b"loss" in job.read_artifact("report.html")) == (True, True)
    training.assert_nothing_is_left()

    write_files(
        tmp_path, {"read.py": "import torch, muster_workers.rank as r\ndef f(): return torch.load(r.input('x'))"}
    )
    reader = client.run(client.upload(tmp_path / "read.py"), "read:f", inputs={"x": f"{job.uri}/checkpoints/parting"})
    assert reader.wait(120).result.returns == ["in its grace"]
    assert "resumed at 3 in its grace" in retry.wait(120).logs()
    job.delete()
    assert saved_by(retry) == ALL_EPOCHS | {"parting.txt": b"written in its grace"}
    assert losses_of(retry) == [1, 1 / 2, 1 / 3, 1 / 4]
    assert [(each.name, each.attempt) for each in retry.checkpoints()] == [("checkpoint", 1), ("parting", 0)]


def test_a_timeout_gives_grace_and_a_deaf_script_is_killed_after_it(client, tmp_path):
    saving = Training(client, tmp_path, timeout_s=8, grace_s=200)
    deaf = Training(client, tmp_path, args=["--deaf"], grace_s=1)
    deaf.job.cancel()
    assert "parting.txt" not in saved_by(deaf.job)
    deaf.assert_nothing_is_left()
    with pytest.raises(muster.JobFailed, match=r"\(timeout\)"):
        saving.job.wait(120)
    assert saving.job.read_artifact("parting.txt") == b"written in its grace"
    saving.assert_nothing_is_left()


def test_curves_and_checkpoints_show_while_the_job_runs(service, command, tmp_path):
    job = Training(service.client, tmp_path, env={"CURVE": HOSTILE[:200]}, grace_s=0).job
    with chromium() as browser:
        page = browser.new_page()
        page.goto(service.client.sign_in_link(job))
        expect(page.locator("#curves figcaption").last).to_have_text("loss 0.5 at step 2")
        expect(page.locator("#curves b").first).to_have_text(HOSTILE[:200])
        with page.expect_download() as download:
            page.get_by_role("link", name="checkpoint", exact=True).click()
        assert torch.load(download.value.path()) == 2
    assert command("checkpoints", job.id).stdout.splitlines()[1].split()[::2] == ["checkpoint", "1"]
    command("checkpoints", job.id, "checkpoint", "-o", tmp_path)
    assert torch.load(tmp_path / "checkpoint.pt") == 2
    with pytest.raises(muster.FolderConflict):
        job.save_checkpoint("checkpoint", tmp_path / "checkpoint.pt")
    with pytest.raises(muster.NotFound, match="did you mean 'checkpoint'"):
        job.read_checkpoint("chekpoint")
    stranger = service.member().http
    assert {stranger.get(f"/v1/jobs/{job.id}/checkpoints{tail}").status_code for tail in ("", "/checkpoint")} == {404}


def test_a_file_that_is_replaced_while_it_is_fetched_arrives_in_one_version(either, tmp_path, monkeypatch):
    script = """
import pathlib, sys, time
from muster_workers import rank
for version in b"12":
    rank.save_artifact("weights", bytes([version]) * 3000)
    rank.save_checkpoint(bytes([version]) * 3000)
    while not pathlib.Path(sys.argv[1], chr(version)).exists():
        time.sleep(0.01)
"""
    write_files(tmp_path, {"train.py": script})
    monkeypatch.setattr("muster._sdk.job_file.PIECE_BYTES", 1000)
    for fetch in (lambda job: job.read_artifact("weights"), lambda job: torch.load(io.BytesIO(job.read_checkpoint()))):
        gates = Path(tempfile.mkdtemp(dir=tmp_path))
        watched = either.client.run(tmp_path / "train.py", args=[str(gates)])
        until(lambda job=watched: job.artifacts() and job.checkpoints())
        with muster.Client(either.url, either.token) as client:
            job = client.job(watched.id)

            def replace_it(reply, gates=gates, watched=watched):
                if reply.status_code == 206 and not (gates / "1").exists():
                    write_files(gates, {"1": "", "2": ""})
                    watched.wait(120)

            client._transport._http.event_hooks["response"].append(replace_it)
            assert fetch(job) == b"2" * 3000


def test_a_script_that_is_edited_while_its_job_waits_runs_as_submitted(service, tmp_path):
    write_files(tmp_path, {"train.py": "print('as submitted', open('data.txt').read())", "data.txt": "beside it"})
    blocker = blocking(service.client, cpus_per_worker=4)
    reply = service.http.post("/v1/jobs", json={"kind": "run", "params": {"code": str(tmp_path / "train.py")}})
    waits_because(job := service.client.job(reply.json()["id"]), "waiting for running jobs")
    write_files(tmp_path, {"train.py": "print('edited')"})
    blocker.cancel()
    assert job.wait(120).logs() == "[rank 0] as submitted beside it\n"
    retry = job.retry().wait(120)
    assert (retry.logs(), retry.result.code_sha256 != job.result.code_sha256) == ("[rank 0] edited\n", True)


def test_an_uploaded_script_in_a_package_runs_and_its_output_is_an_artifact(service, command, tmp_path, monkeypatch):
    script = """
import os
from muster_workers import rank
from .sizes import WIDTH
os.makedirs("out")
open("out/model.pt", "w").write(rank.input("notes").read_text() * WIDTH + str(rank.dataset("rows")[0]["clip"]))
"""
    files = {
        "pkg/train.py": script,
        "pkg/sizes.py": "WIDTH = 3",
        "notes": "x",
        "rows.csv": "clip,n\na.wav,1",
        "a.wav": "b",
    }
    write_files(tmp_path, files)
    monkeypatch.chdir(tmp_path)
    member, inputs = service.member("read", "submit", "code"), ["--input", "notes=notes", "--input", "rows=rows.csv"]
    for how in (["pkg/train.py"], ["-m", "pkg.train", "--grace-s", 3]):
        job = member.client.job(
            json.loads(command("run", *how, *inputs, "--json", token=member.token.secret).stdout)["id"]
        )
        assert (job.params["code"].startswith("upload://"), saved_by(job)) == (True, {"out/model.pt": b"xxxb'b'"})
    assert job.info.grace_s == 3


def test_the_example_pipeline_is_killed_twice_and_scores_what_an_undisturbed_run_saves(service, tmp_path):
    folder, client = shutil.copytree(ROOT / "examples/digits", tmp_path / "digits"), service.client
    site = runpy.run_path(str(folder / "digits_site.py"))
    with site["manifests_in"](folder):
        ran = service.cli("submit", folder / "pipeline.yaml", "--json")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    images, _, training, scores = (client.job(each["id"]) for each in json.loads(ran.stdout))
    assert (training.attempt, [f"Resuming at epoch {epoch}" in training.logs() for epoch in (2, 4)]) == (3, [True] * 2)

    undisturbed = client.run(folder / "train.py", inputs={"images": images}, workers=2).wait(200)
    assert training.read_table("metrics.parquet") == undisturbed.read_table("metrics.parquet")
    model = runpy.run_path(str(folder / "digits_cnn.py"))["build"]()
    model.load_state_dict(torch.load(io.BytesIO(undisturbed.read_checkpoint("best"))))
    pixels, labels = (each[site["TRAINING_IMAGES"] :] for each in load_digits(return_X_y=True))
    predicted = model(torch.tensor(np.round(pixels * 255 / 16) / 255).float().view(-1, 1, 8, 8)).argmax(1)
    assert scores.predictions()["prediction"].to_pylist() == predicted.tolist()
    assert scores.result.metrics["accuracy"] == (predicted.numpy() == labels).mean() > 0.85
