"""From many runs to a decision: sweeps, gates, the leaderboard and webhooks, by command, SDK and page."""

import csv
import json
import runpy
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from playwright.sync_api import expect
from sklearn.datasets import load_digits

import muster
from tests.support.browser import unreadable
from tests.support.gated_jobs import Download
from tests.support.installs import ROOT
from tests.support.jobs import MODELS, numbers_table, scripted
from tests.support.reports import HOSTILE
from tests.support.waiting import until
from tests.support.webhooks import SECRET, Receiver


@pytest.fixture
def answers(tmp_path):
    """Params that score recorded answers to 100 questions. The column `wN` has the first N of them wrong."""
    with (tmp_path / "answers.csv").open("w", newline="") as file:
        header = ["question", "answer", "topic", *(f"w{wrong}" for wrong in (0, 2, 30))]
        rows = [
            [f"{HOSTILE} {row}?", "yes", "ab"[row % 2], *("no" if row < wrong else "yes" for wrong in (0, 2, 30))]
            for row in range(100)
        ]
        csv.writer(file).writerows([header, *rows])
    return {"task": "text-generation", "data": tmp_path / "answers.csv", "slices": ["topic"]}


def test_the_example_pipeline_trains_sweeps_every_epoch_and_gates_the_best(service, tmp_path):
    folder, member = (
        shutil.copytree(ROOT / "examples/digits", tmp_path / "digits"),
        service.member("read", "submit", "code"),
    )
    site = runpy.run_path(str(folder / "digits_site.py"))
    with site["manifests_in"](folder):
        ran = service.cli("submit", folder / "sweep.yaml", "--json", token=member.token.secret)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    *_, training, baseline, sweep, gate = (member.client.job(each["id"]) for each in json.loads(ran.stdout))

    model, expected = runpy.run_path(str(folder / "digits_cnn.py"))["build"](), {}
    pixels, labels = (each[site["TRAINING_IMAGES"] :] for each in load_digits(return_X_y=True))
    for name in (f"epoch{epoch}.safetensors" for epoch in range(1, 5)):
        model.load_state_dict(safetensors.torch.load(training.read_artifact(name)))
        predicted = model(torch.tensor(np.round(pixels * 255 / 16) / 255).float().view(-1, 1, 8, 8)).argmax(1)
        expected[f"{training.uri}/{name}"] = (predicted.numpy() == labels).mean()
    rows = [(row.values["params.weights"], row.metrics["accuracy"]) for row in sweep.result.rows]
    assert rows == sorted(expected.items(), key=lambda row: -row[1])
    compared = gate.result.comparison
    assert (compared.a, compared.b, gate.result.verdict.finding) == (baseline.id, sweep.result.best.job, "better")
    assert b"accuracy over weights" in sweep.read_artifact("report.html")
    assert b"accuracy by label" in gate.read_artifact("report.html")


def test_a_sweep_shares_one_gang_and_its_jobs_are_gated_and_ranked(either, answers, site):
    member, receiver = either.member(), Receiver(site)
    client, models = member.client, {"params.model": ["recorded:w30", "recorded:w2", "recorded:none", "recorded:w0"]}
    job = {"kind": "evaluate", "params": answers | {"require": {"exact_match": {"min": 0.9}}}}
    sweep = client.sweep(job, models, workers=1, cpus_per_worker=3, notify=receiver.notify).wait(120)
    rows, jobs = sweep.result.rows, client.jobs(parent=sweep)[::-1]
    assert [(row.job, row.state, row.tied_with_best) for row in rows] == [
        (jobs[3].id, "succeeded", True),
        (jobs[1].id, "succeeded", True),
        (jobs[0].id, "failed", None),
        (jobs[2].id, "failed", None),
    ]
    assert (jobs[0].error.code, jobs[0].info.gang, jobs[0].parent) == ("check_failed", jobs[1].info.gang, sweep.id)
    until(lambda: sweep.refresh().info.notification.state == "delivered")
    assert [event["data"]["result"]["best"]["job"] for event in receiver.events] == [jobs[3].id]
    assert SECRET not in member.http.get(f"/v1/jobs/{sweep.id}").text + sweep.read_artifact("report.html").decode()

    [table] = client.leaderboard()
    assert [(row.model, row.value) for row in table.rows] == [
        ("recorded:w0", 1),
        ("recorded:w2", 0.98),
        ("recorded:w30", 0.7),
    ]
    assert (either.member().client.leaderboard(parent=sweep), client.jobs(q="D:W3", kind="evaluate")[0].id) == (
        [],
        jobs[0].id,
    )
    with pytest.raises(muster.JobFailed, match=r"check_failed.*cannot rule out"):
        client.gate(sweep, jobs[1], require_no_worse=True).wait(60)

    retry = sweep.retry(cpus_per_worker=1).wait(120)
    again = {
        job.info.retry_of: job.resources.cpus_per_worker for job in client.jobs(parent=retry) if job.parent == retry.id
    }
    assert (again, retry.result.best.job) == ({jobs[0].id: 1, jobs[2].id: 1}, jobs[3].id)
    sweep.delete(), retry.delete()
    assert [job.kind for job in client.jobs()] == ["gate"]


def test_the_commands_gate_by_their_exit_status(service, command, answers):
    token, flags = service.member().token.secret, ["--task", answers["task"], "--data", answers["data"], "-n", 1]
    over = ["--over", "model=[recorded:w0, recorded:w2, recorded:w30]", "--slice", "topic"]
    sweep = json.loads(command("evaluate", *flags, *over, "--json", token=token).stdout)
    best, near, far = (row["job"] for row in sweep["result"]["rows"])
    assert "tied with the best  model=recorded:w2" in command("show", sweep["id"], token=token).stdout
    for other, options, finding, status in [
        (far, [], "worse", 1),
        (far, ["--margin", 0.25], "inconclusive", 0),
        (near, [], "inconclusive", 0),
        (near, ["--require-no-worse"], "inconclusive", 1),
        (near, ["--require-no-worse", "--margin", 0.1], "inconclusive", 0),
    ]:
        printed = command(
            "compare", best, other, "--fail-if-worse", "exact_match", *options, token=token, status=status
        )
        assert [word for word in ("better", "worse", "inconclusive") if word in printed.stdout] == [finding]
    markdown = command("compare", far, sweep["id"], "--markdown", token=token).stdout
    assert "| `exact_match` | 0.7 | 1 | +0.3 | (" in markdown
    assert "| `a` | 50 | 0.7 | 1 |" in markdown
    assert "The gate fails" in command("gate", best, far, token=token, status=1).stdout
    assert f"| 3 | `{far}` | `recorded:w30` | 0.7 |" in command("leaderboard", "--markdown", token=token).stdout
    assert [line.split()[1] for line in command("leaderboard", "-q", "w2", token=token).stdout.splitlines()[2:]] == [
        near
    ]
    required = ["recorded:w2", *flags, "--require", "exact_match >= 0.99"]
    assert "is 0.98, and must be at least 0.99" in command("evaluate", *required, token=token, status=1).stdout


def test_a_sweep_may_do_only_what_its_jobs_could(service, tmp_path):
    plain, other = service.member(), service.member().client.netcheck(workers=999)
    service.client.admin.set_caps(plain.owner, cpus=2)
    analysis = {"kind": "analyze", "params": {"model": "timm:a"}}
    for job, matrix, refusal, words in [
        (
            analysis,
            {"params": [analysis["params"], {"model": "python:a:b", "code": MODELS / "nets.py"}]},
            muster.Forbidden,
            "`code` scope",
        ),
        (analysis, {"params.weights": ["/teams/none", "file:///etc/passwd"]}, muster.Forbidden, "job.params.weights:"),
        (analysis, {"params.weights": f"{other.uri}/*"}, muster.BadRequest, "there is no job"),
        (analysis, {"after": [[], [other.id]]}, muster.BadRequest, "there is no job"),
        (analysis, {"resources.workers": [1, 3]}, muster.BadRequest, "cap of 2 CPUs"),
        (analysis, {"notify": [{"url": "http://127.0.0.2:1/", "secret": SECRET}]}, muster.BadRequest, "ALLOW_NETWORKS"),
    ]:
        with pytest.raises(refusal, match=words):
            plain.client.sweep(job, matrix)
    assert plain.client.jobs() == []


def test_a_job_that_is_made_later_runs_the_code_that_was_submitted(client, site, tmp_path):
    (code := tmp_path / "scripted.py").write_text((MODELS / "scripted.py").read_text())
    first = Download(client, site, tmp_path)
    job = {"kind": "evaluate", "params": scripted(numbers_table(tmp_path, 20)) | {"code": code}}
    sweep = client.sweep(job, {"params.model_args.wrong_on": [4]}, workers=2, after=first.job)
    code.write_text("raise SystemExit('edited')")
    first.release()
    assert sweep.wait(120).result.best.metrics["accuracy"] == 0.75


def test_two_jobs_are_found_chosen_and_compared_by_keyboard_at_a_phones_width(page, service, answers):
    client = service.member().client
    job = {"kind": "evaluate", "params": answers | {"limit": 90}}
    sweep = client.sweep(job, {"params.model": ["recorded:w0", "recorded:w2", "recorded:w30"]}, workers=1, name=HOSTILE)
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(client.sign_in_link(sweep))
    expect(page.get_by_role("row", name="recorded:w2")).to_contain_text("tied with the best")
    assert unreadable(page) == []
    page.get_by_role("link", name="model=recorded:w30").click()
    expect(page.locator("#facts")).to_contain_text("answers.csv")
    expect(page.locator("#facts")).to_contain_text("Limit90")
    expect(page.frame_locator("iframe").get_by_text("exact_match by topic")).to_be_visible()
    assert [unreadable(frame) for frame in page.frames] == [[], []]

    page.get_by_role("link", name="Leaderboard").click()
    expect(page.get_by_role("link", name="3. recorded:w30")).to_be_visible()
    assert unreadable(page) == []
    page.get_by_role("link", name="Muster").click()
    page.get_by_label("Kind").select_option("evaluate")
    page.get_by_label("Search").fill("RECORDED:W")
    page.keyboard.press("Enter")
    page.wait_for_url(lambda url: "RECORDED" in url)
    expect(page.get_by_role("row", name="recorded:w2")).to_contain_text("exact_match 0.9778")
    assert unreadable(page) == []
    page.get_by_role("button", name="Filter").focus()
    for key in ("Tab", "Space", "Tab", "Tab", "Space", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_text("Only A gets 28 right, and only B 0")).to_be_visible()
    expect(page.get_by_text(f"{HOSTILE} 2?")).to_be_visible()
    assert unreadable(page) == []
