import csv
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster_workers.models.hf.answers import best_span
from tests.support.field_scores import answer_of, squad_scores
from tests.support.generators import write_rows
from tests.support.reports import HOSTILE, Report
from tests.support.tiny_heads import save_bert

RNG = random.Random(1)
CONTEXTS = [" ".join(RNG.choices("abcdefghij", k=length)) for length in (3, 20, 43, 44, 45, 71, 150, 4, 2, 5, 3, 2)]
ROWS = [{"question": "x y", "context": text, "answers": [text[:9], text[-3:]]} for text in CONTEXTS]


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    loaded = save_bert(folder := tmp_path_factory.mktemp("reader"), "ForQuestionAnswering")
    expected = [answer_of(*loaded, row["question"], row["context"], 48, 16) for row in ROWS]
    return {"model": f"hf:{folder}", "task": "question-answering", "batch_size": 3}, expected


def squad_json(file, rows):
    paragraphs = [
        {
            "context": row["context"],
            "qas": [row | {"id": f"q{key}", "answers": [{"text": each} for each in row["answers"]]}],
        }
        for key, row in enumerate(rows)
    ]
    file.write_text(json.dumps({"version": "1.1", "data": [{"title": "t", "paragraphs": paragraphs}]}, indent=1))
    return str(file)


@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(-9, 9)), min_size=1, max_size=12), st.integers(1, 14))
def test_the_best_span_is_the_best_of_all_that_are_short_enough(logits, most):
    starts, ends = np.array(logits, float).T
    first, last, total = best_span(starts, ends, most)
    assert first <= last < first + most
    assert (
        total == starts[first] + ends[last] == max(start + max(ends[at : at + most]) for at, start in enumerate(starts))
    )


def test_long_contexts_are_read_in_windows(ranks, reader, tmp_path):
    ended = ranks.succeed("evaluate", **reader[0], data=squad_json(tmp_path / "dev.json", ROWS))
    answers, rows = [answer for answer, _ in reader[1]], ended.predictions()
    assert [row["prediction"] for row in rows] == answers
    assert [text[row["start"] : row["end"]] for text, row in zip(CONTEXTS, rows, strict=True)] == answers
    assert ended.result["metrics"] == pytest.approx(squad_scores(answers, [row["answers"] for row in ROWS]), abs=1e-6)
    assert (rows[0]["sample"], ended.result["truncated"]) == ("q0", 0)


def test_tables_give_the_same_samples_as_squads_json(ranks, reader, tmp_path):
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows([ROWS[0], *(row.values() for row in ROWS)])
    as_on_the_hub = [row | {"answers": {"text": row["answers"], "answer_start": [0, 0]}} for row in ROWS]
    files = (
        squad_json(tmp_path / "dev.json", ROWS),
        str(tmp_path / "rows.csv"),
        write_rows(tmp_path / "a.json", as_on_the_hub),
    )
    results = [ranks.succeed("evaluate", **reader[0], data=each).result for each in files]
    assert len({(each["predictions_sha256"], each["provenance"]["data_sha256"]) for each in results}) == 1


def test_the_model_may_give_no_answer_if_some_question_has_none(ranks, reader, tmp_path):
    params = reader[0] | {"data": squad_json(tmp_path / "dev.json", [*ROWS[:-1], ROWS[-1] | {"answers": []}])}
    expected = ["" if margin < 0 else answer for answer, margin in reader[1]]
    assert 0 < expected.count("") < len(ROWS)
    ended = ranks.succeed("evaluate", **params)
    assert [row["prediction"] for row in ended.predictions()] == expected
    assert ended.result["metrics"] == pytest.approx(
        squad_scores(expected, [row["answers"] for row in ROWS[:-1]] + [[]])
    )
    assert ranks.succeed("evaluate", **params, limit=2).result["provenance"]["preprocessing"]["no_answer"]
    assert all(
        row["prediction"] for row in ranks.succeed("evaluate", **params, task_args={"no_answer": False}).predictions()
    )


def test_a_long_question_is_cut_and_texts_stay_texts(ranks, reader, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "x " * 99, "context": HOSTILE, "answer": HOSTILE}])
    ended = ranks.succeed("evaluate", **reader[0], data=data)
    assert (ended.result["truncated"], HOSTILE in Report(ended.report).text) == (1, True)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ('{"data": [{"paragraphs": [{"qas": []}]}]}', {}, "article 1 of"),
        ('{"data": [{"paragraphs": [\n', {}, "is not JSON"),
        ('{"question": "a", "context": "b", "answer": "[{\'text\': 1} {}]"}', {}, "neither a text nor a list"),
        ('{"question": "a", "context": "b", "answer": ""}\n', {}, "it has no label"),
        ('{"question": "a", "context": "b", "answer": "b"}\n', {"window": 49}, "`window` must be from 16 to 48"),
    ],
)
def test_bad_input_is_named(ranks, reader, tmp_path, content, options, message):
    (tmp_path / "dev.json").write_text(content)
    assert message in ranks.refuse("evaluate", **reader[0], data=str(tmp_path / "dev.json"), **options)


@pytest.mark.parametrize("name", ["dev.json", "dev.parquet"])
def test_a_context_past_a_cells_limit_is_refused_in_any_format(ranks, reader, tmp_path, name):
    rows, data = [{"question": "a", "context": "b " * 2**23 + "b", "answers": ["b"]}], tmp_path / name
    if name == "dev.json":
        data.write_text(json.dumps({"data": rows}))
    else:
        pq.write_table(pa.Table.from_pylist(rows), data)
    assert f"of {data} has over 16,777,216 characters" in ranks.refuse("evaluate", **reader[0], data=str(data))
