"""The tutorials, each run as one shell session, exactly as it is printed."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.installs import ROOT
from tests.support.needs import hub_model


def follow(page, folder, **variables):
    """Run the page's commands, stopping at the first that fails, and return what each block printed."""
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S)
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = ["bash", "-ec", "echo NEXT BLOCK\n".join(blocks)]
    with (folder / "printed").open("w") as printed:
        options = {"stdout": printed, "stderr": printed, "start_new_session": True}
        shell = subprocess.Popen(command, cwd=folder, env=os.environ | variables, **options)
    try:
        status = shell.wait(280)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)  # its servers, if it did not get as far as stopping them
    assert status == 0, (folder / "printed").read_text()
    return (folder / "printed").read_text().split("NEXT BLOCK\n")


def test_from_an_empty_folder_to_a_decision(tmp_path):
    own_service = {"MUSTER_HOME": str(tmp_path / "home"), "MUSTER_PORT": "0", "MUSTER_DASHBOARD": "false"}
    *_, trained, _, swept, compared, passed, failed, _ = follow(
        "tutorial.md", tmp_path, CHECKOUT=str(ROOT), **own_service
    )
    assert float(re.search(r"Best accuracy on held-out images: ([\d.]+)", trained)[1]) > 0.85
    assert re.search(r"best +weights=epoch[34].*worse +weights=epoch1", swept, re.S)
    assert "accuracy" in compared
    assert ("better" in passed, "check_failed" in failed, failed.endswith("Keep the newer model\n")) == (True,) * 3
    assert len(list(tmp_path.glob("digits/weights/epoch*.safetensors"))) == 4
    assert not (tmp_path / "home/url").exists()


@pytest.mark.model_libraries
def test_which_prompt_is_better(service, tmp_path):
    hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    *_, mistakes, compared = follow(
        "tutorial-language-model.md", tmp_path, MUSTER_URL=service.url, MUSTER_TOKEN=service.token
    )
    assert re.search(r"Country: \w+", mistakes)
    assert "exact_match" in compared
