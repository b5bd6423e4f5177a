"""A sweep's request: its combinations, its refusals and its secrets."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster._sdk.requests import resolved
from muster.cli.job_file import read_job_file
from muster.errors import BadRequest
from muster.wire.redaction import redact_json
from muster.wire.requests import parse_job, with_jobs_replaced

EVALUATION = {"kind": "evaluate", "params": {"model": "timm:a", "task": "image-classification", "data": "/data"}}
PROGRAM = {"kind": "run", "params": {"code": "/train.py", "args": ["--lr", "1"]}}


def sweep(matrix, job=EVALUATION, **params):
    return {"kind": "sweep", "params": {"job": job, "matrix": matrix, **params}}


@given(st.lists(st.integers(1, 4), min_size=3, max_size=3))
def test_each_combination_comes_once_and_each_model_in_one_run(sizes):
    seeds, models, limits = (range(1, size + 1) for size in sizes)
    matrix = {"params.seed": [*seeds], "params.model": [f"timm:{each}" for each in models], "params.limit": [*limits]}
    made = [each.params for each in parse_job(sweep(matrix)).params.requests]
    assert len({(each.seed, each.model, each.limit) for each in made}) == len(made) == math.prod(sizes)
    assert [each.model for each in made] == sorted(each.model for each in made)


def test_a_field_may_be_an_item_of_a_list_or_lie_within_another():
    made = parse_job(sweep({"params.args.1": ["2"], "params.env.A": ["b"], "params.env": [{"C": "d"}]}, PROGRAM))
    assert [(each.params.args, each.params.env) for each in made.params.requests] == [
        (["--lr", "2"], {"A": "b", "C": "d"})
    ]
    assert made.params.runs_user_code()


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (sweep({f"params.model_args.a{number}": [*range(100)] for number in range(16)}), "over the limit of 1,000"),
        (sweep({"params.seed": [*range(1000)]}, EVALUATION | {"name": "a" * 70_000}), "64 MiB"),
        (sweep({"params.batch_size": [1, 0]}), r'with \{"params.batch_size": 0\}, job.params.batch_size: .* 1'),
        (sweep({"params.wieghts": ["/a"]}), "did you mean 'weights'"),
        (sweep({"params.weights": "/epoch*.pt"}), "a list of values, or a pattern"),
        (sweep({"params.seed": []}), "a list of values"),
        (sweep({"params.seed": [1, 1]}), "twice"),
        (sweep({"params.model.size": [1]}), "is not a mapping"),
        (sweep({}), "at least 1"),
        (sweep({"params.seed": [1]}, metric="acuracy"), "did you mean 'accuracy'"),
        (sweep({"params.args.1": ["1"]}, PROGRAM, metric="toxicity"), ":higher or :lower"),
        (sweep({"name": ["a"]}, sweep({"params.seed": [1]})), "cannot be a sweep"),
        (sweep({"params": [{}]}, {"kind": "netcheck", "params": 1}), "must be a mapping"),
        (sweep({"name": ["a"]}, {}), "job.kind: required"),
    ],
)
def test_a_mistake_in_any_job_refuses_the_sweep(request_, message):
    with pytest.raises(BadRequest, match=message):
        parse_job(request_)


def test_it_waits_only_for_what_all_its_jobs_need():
    matrix = {"params.weights": ["job://a/w", "job://b/w"], "params.model": "hf:job://c/step-*"}
    request = with_jobs_replaced(sweep(matrix, EVALUATION | {"after": ["d"]}), str.upper)
    assert parse_job(request).params.named_jobs() == {"A": False, "B": False, "C": True, "D": True}


def test_no_secret_of_its_job_or_its_matrix_is_shown():
    secrets = [f"Xq7{letter}Zr2Lm9Vb4Nc8Kd3Hf6Tg1Ys" for letter in "abcdefg"]
    job = PROGRAM | {"params": PROGRAM["params"] | {"args": ["--api-key", "x"], "env": {"TOKEN": secrets[0]}}}
    job |= {"notify": {"url": f"https://me:{secrets[1]}@hooks.example/{secrets[2]}", "secret": f"whsec_{secrets[3]}"}}
    matrix = {"params.args.1": [secrets[4]], "params.env.HF_TOKEN": [secrets[5]], "params.env.LR": ["0.1", "0.2"]}
    request = parse_job(sweep(matrix | {"params.inputs.a": [f"https://x.example/a?token={secrets[6]}"]}, job))
    shown = json.dumps([redact_json(request.model_dump(mode="json")), [cell.values for cell in request.params.cells()]])
    assert [secret for secret in secrets if secret in shown] == []
    assert '"params.env.LR": ["0.1", "0.2"]' in shown
    assert "https://hooks.example/***" in shown


@pytest.mark.parametrize(
    ("params", "matrix"),
    [
        ({}, {"params.env.DB_CONFIG": ["host=db password=hunter2"]}),
        ({}, {"params.env.RUN_MODE": ['{"password":"hunter2"}']}),
        ({"env": {"API_TOKEN": "hunter2"}, "args": ["a", "b"]}, {"params.args.1": ["hunter2", "x"]}),
        ({"args": ["a", "hunter2"]}, {"params.env.API_TOKEN": ["hunter2"]}),
    ],
)
def test_a_sweep_hides_what_its_jobs_hide(params, matrix):
    request = parse_job(sweep(matrix, PROGRAM | {"params": PROGRAM["params"] | params}))
    shown = [redact_json(request.model_dump(mode="json")), [cell.values for cell in request.params.cells()]]
    assert "hunter2" not in json.dumps(shown)


def test_paths_and_numbers_are_read_as_in_the_job_itself(tmp_path):
    (tmp_path / "sweep.yaml").write_text(
        "{kind: sweep, params: {job: {kind: run, params: {code: train.py}}, matrix: "
        "{params.inputs.data: [a.csv], params.kwargs.lr: [1e-3], params.args.0: [1e-3]}}}"
    )
    [request] = read_job_file(tmp_path / "sweep.yaml")
    assert request["params"]["job"]["params"]["code"] == f"{tmp_path}/train.py"
    assert list(request["params"]["matrix"].values()) == [[f"{tmp_path}/a.csv"], [0.001], ["1e-3"]]
    assert resolved(sweep({"params.seed": range(2)}), tmp_path)["params"]["matrix"] == {"params.seed": [0, 1]}
