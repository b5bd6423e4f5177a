"""The manual's examples, run as they stand."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from muster.wire.kinds import KINDS
from muster.wire.requests import with_jobs_replaced
from tests.support.installs import ROOT
from tests.support.needs import hub_model, program
from tests.support.site import png

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]


def examples_in(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.fixture
def shell(service, site, tmp_path):
    """A function that runs a command in a folder with the files that the examples name, and returns its output."""
    hub_model("timm/resnet18.a1_in1k")
    rows = [f"{site.add(f'{number}.png', png(number))},{number}" for number in range(4)]
    (tmp_path / "urls.csv").write_text("\n".join(["url,label", *rows]))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    variables = {"MUSTER_URL": service.url, "MUSTER_TOKEN": service.token}
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def run(*command, status=0):
        ran = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True, check=False
        )
        assert ran.returncode == status, ran.stdout + ran.stderr
        return ran.stdout

    return run


@pytest.mark.model_libraries
def test_the_readmes_examples(shell, tmp_path):
    lines = [line for block in examples_in("README.md", "sh") for line in block.splitlines()]
    commands = [line for line in lines if line.startswith("muster ") and not line.startswith("muster serve")]
    assert shell("bash", "-ec", "\n".join(commands)).count("succeeded\n") == len(commands) >= 3
    [script] = examples_in("README.md", "python")
    assert shell("python", "-c", script).startswith("4089184256\n{'accuracy': ")
    assert (tmp_path / "out/report.html").exists()


@pytest.mark.model_libraries
def test_the_example_pipeline_and_the_curl_session(shell, tmp_path):
    program("curl")
    program("jq")
    (tmp_path / "pipeline.yaml").write_text((ROOT / "examples/pipeline.yaml").read_text())
    assert shell("muster", "submit", "pipeline.yaml", "--save", "out").count("succeeded\n") == 2
    assert sorted(path.parent.name for path in tmp_path.glob("out/*/report.html")) == ["scores", "shards"]
    assert "event: state" in shell("bash", "-c", examples_in("docs/http.md", "sh")[0])
    assert "4.09 G" in (tmp_path / "report.html").read_text()


@pytest.mark.model_libraries
def test_the_curl_session_exits_with_an_error_when_its_job_fails(shell):
    program("curl")
    program("jq")
    session = examples_in("docs/http.md", "sh")[0].replace("torchvision:resnet50", "torchvision:resnet5")
    assert '"state":"failed"' in shell("bash", "-c", session, status=1)


def test_the_ci_recipe_passes_an_equal_model_and_fails_a_worse_one(shell, client, tmp_path):
    program("jq")
    rows = [f"{row},yes,yes,{'no' if row < 20 else 'yes'}" for row in range(100)]
    (tmp_path / "answers.csv").write_text("\n".join(["question,answer,good,bad", *rows]))
    client.evaluate("recorded:good", "text-generation", tmp_path / "answers.csv", labels={"role": "baseline"}).wait(120)
    recipe = f"TASK=text-generation DATA=answers.csv METRIC=exact_match\n{examples_in('docs/gates.md', 'sh')[1]}"
    for model, finding, status in [("good", "**inconclusive**", 0), ("bad", "**worse**", 1)]:
        shell("bash", "-c", f"MODEL=recorded:{model} {recipe}", status=status)
        assert finding in (tmp_path / "comment.md").read_text()
    shell("bash", "-c", f"MODEL=recorded:absent {recipe}", status=1)


def test_openapi_has_a_valid_example_of_each_kind(service):
    body = service.http.get("/openapi.json").json()["paths"]["/v1/jobs"]["post"]["requestBody"]
    examples = body["content"]["application/json"]["examples"].values()
    parent = service.client.netcheck(workers=999).id
    requests = [with_jobs_replaced(each["value"], lambda _: parent) for each in examples]
    assert {service.client.dry_run(each).kind for each in requests} == set(KINDS)


def test_every_link_leads_to_a_file_and_a_heading():
    def headings(page):
        return [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-")
            for each in re.findall("^#+ (.*)", page.read_text(), re.M)
        ]

    links = [
        (page, *link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    targets = [(page.parent / path if path else page, heading) for page, path, heading in links]
    assert [each for each in targets if not each[0].exists() or (each[1] and each[1] not in headings(each[0]))] == []
    assert {page.resolve() for page, _ in targets} >= set(PAGES[1:])
