"""A few rows of public data through real models. `benchmarks/field_scores.py` does all rows."""

import pytest

from tests.support.field_scores import CASES
from tests.support.reports import Report

ROWS = {"text-retrieval": 12, "sentence-similarity": 20, "question-answering": 6, "token-classification": 24}
ROWS |= {"object-detection": 1}


@pytest.mark.parametrize("case", CASES)
def test_a_task_agrees_with_its_fields_library(ranks, tmp_path, case):
    params, expected = CASES[case](tmp_path, ROWS.get(case, 2))
    ended = ranks.succeed("evaluate", task=case.split()[0], **params)
    assert ended.result["metrics"] == pytest.approx(expected, abs=1e-6)
    assert all(value > 0 for value in expected.values())
    assert "Worst" in Report(ended.report).text
