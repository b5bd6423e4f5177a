import json
import subprocess
import sys
from typing import Any

import pytest

import muster
from muster._sdk.requests import from_keywords, resolved
from muster.cli.job_file import read_job_file
from muster.wire.requests import parse_job

EVALUATE = {"model": "timm:resnet18", "task": "image-classification", "data": "/data.csv"}


@pytest.mark.parametrize(
    ("changes", "field", "words"),
    [
        ({"kind": "evalute"}, "kind", "did you mean 'evaluate'?"),
        ({"kind": None}, "kind", "required"),
        ({"kind": ["analyze"]}, "kind", "unknown kind"),
        ({"prority": 1}, "prority", "did you mean 'priority'?"),
        ({"resources": {"worker": 2}}, "resources.worker", "did you mean 'workers'?"),
        ({"resources": {"workers": 0}}, "resources.workers", "greater than or equal to 1"),
        ({"name": "a\x1b[2Jb"}, "name", "control characters"),
        ({"name": "\ud800"}, "body", "JSON cannot carry"),
        ({"params": json.loads("[" * 40 + "]" * 40)}, "body", "nested more than 32 deep"),
        ({"timeout_s": float("nan")}, "body", "JSON cannot carry"),
        ({"params": EVALUATE | {"batchsize": 1}}, "params.batchsize", "did you mean 'batch_size'?"),
        ({"params": EVALUATE | {"columns": {"lable": "y"}}}, "params.columns.lable", "did you mean 'label'?"),
        ({"params": EVALUATE | {"task": "text_classification"}}, "params.task", "'text-classification'?"),
        ({"params": EVALUATE | {"model": "torchvison:vgg11"}}, "params.model", "did you mean 'torchvision'?"),
        ({"params": EVALUATE | {"model": "resnet50"}}, "params.model", "'torchvision:resnet50'?"),
        ({"params": EVALUATE | {"model": "python:net"}}, "params.model", "python:MODULE:FACTORY"),
        ({"params": EVALUATE | {"model": "python:net:build"}}, "params", "needs `code`"),
        ({"params": EVALUATE | {"data": "data.csv"}}, "params.data", "relative path"),
        ({"params": EVALUATE | {"classes": "names.txt"}}, "params.classes", "relative path"),
        ({"params": EVALUATE | {"classes": ["cat", ""]}}, "params.classes.1", "at least 1 character"),
        ({"params": EVALUATE | {"columns": {"choices": ["a"]}}}, "params.columns.choices", "at least 2 items"),
        ({"params": EVALUATE | {"label_map": {"cat": 1.5}}}, "params.label_map.cat", "valid integer"),
        ({"params": EVALUATE | {"data": "htps://a/b"}}, "params.data", "did you mean 'https'?"),
        ({"params": EVALUATE | {"data": "upload://abc/x"}}, "params.data", "upload://SHA256/NAME"),
        ({"params": EVALUATE | {"revision": "../../token"}}, "params.revision", "not the name of a branch"),
        ({"params": EVALUATE | {"model_args": {"checkpoint_path": "/x"}}}, "params", "would steer its loading"),
        ({"params": EVALUATE | {"model_args": {"pretrained_cfg": {"url": "x"}}}}, "params", "would steer its loading"),
        ({"kind": "download", "params": {}}, "params", "either `manifest` or `urls`"),
        (
            {"kind": "analyze", "params": {"model": "timm:x", "inputs": [{"shape": [1], "dtpe": "bool"}]}},
            "params.inputs.0.dtpe",
            "did you mean 'dtype'?",
        ),
    ],
)
def test_a_refusal_names_the_field_and_the_nearest_right_value(changes, field, words):
    with pytest.raises(muster.BadRequest) as refused:
        parse_job({"kind": "evaluate", "params": EVALUATE} | changes)
    [error] = refused.value.problem.errors
    assert error.field == field
    assert words in error.message


def test_every_bad_field_is_named():
    with pytest.raises(muster.BadRequest) as refused:
        parse_job({"kind": "evaluate", "params": {"model": "timm:x", "limit": 0}})
    assert {error.field for error in refused.value.problem.errors} == {"params.task", "params.data", "params.limit"}


def test_parents_are_after_and_job_uris():
    params = EVALUATE | {"data": "job://b", "weights": "job://c/model.pt"}
    assert parse_job({"kind": "evaluate", "params": params, "after": ["a", "b"]}).parents() == ["a", "b", "c"]


def test_keywords_are_sorted_into_params_resources_and_job_fields(tmp_path):
    request = from_keywords("download", {"manifest": "urls.csv", "workers": 4, "name": "n", "url_column": None})
    assert resolved(request, tmp_path) == {
        "kind": "download",
        "name": "n",
        "params": {"manifest": str(tmp_path / "urls.csv")},
        "resources": {"workers": 4},
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "kind: download\r\nname: 2026-01-31\r\nparams:\r\n  manifest: café.csv\r\n",
        '{\n\t"kind": "download", "name": "2026-01-31",\n\t"params": {"manifest": "café.csv"}}',
    ],
)
def test_job_files_read_alike_however_they_were_saved(tmp_path, text, encoding):
    (tmp_path / "job").write_bytes(text.encode(encoding))
    expected = {"kind": "download", "name": "2026-01-31", "params": {"manifest": str(tmp_path / "café.csv")}}
    assert read_job_file(tmp_path / "job") == [expected]


def test_a_job_file_in_a_legacy_encoding_is_refused_by_its_line(tmp_path):
    (tmp_path / "job").write_bytes("kind: download\nname: café\n".encode("cp1252"))
    with pytest.raises(muster.MusterError, match=r"Line 2 of .* is not UTF-8"):
        read_job_file(tmp_path / "job")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a0: &a0 lol\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "16 MiB"),
        ("#" * (2**24 + 1), "16 MiB"),
        ("a: " + "[" * 100_000, "nested more than 32 deep"),
        ("[" * 100_000, "nested more than 32 deep"),
        ("kind: !!python/object/apply:os.getcwd []", "neither YAML nor JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_job_file_past_a_limit_is_refused(tmp_path, text, words):
    (tmp_path / "job").write_text(text)
    with pytest.raises(muster.MusterError, match=words):
        read_job_file(tmp_path / "job")


def test_every_exported_error_descends_from_muster_error():
    exported = [getattr(muster, name) for name in muster.__all__]
    errors = {each for each in exported if isinstance(each, type) and issubclass(each, BaseException)}
    assert errors == {each for each in vars(muster.errors).values() if isinstance(each, type)} - {Any}
    assert all(issubclass(each, muster.MusterError) for each in errors)


@pytest.mark.parametrize(
    ("module", "heavy"),
    [("muster.cli.following", {"torch", "ray", "boto3"}), ("muster_service.boot.launch", {"torch"})],
)
def test_light_processes_stay_light(module, heavy):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert module in loaded
    assert heavy.isdisjoint(loaded)
