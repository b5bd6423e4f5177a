import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from muster_workers.tasks.text_retrieval import task
from muster_workers.tasks.text_retrieval.candidates import best_of, keys_of, unpacked
from muster_workers.tasks.text_retrieval.metrics import measures
from tests.support.field_scores import retrieval_scores, trec_eval, write_beir
from tests.support.generators import write_rows
from tests.support.reports import HOSTILE, Report
from tests.workers.tasks.test_embedding import save_sentence_model

RNG = random.Random(0)
CORPUS = [
    {"_id": str(key), "title": "t" * (key % 2), "text": " ".join(RNG.choices("abcdefgh", k=9))} for key in range(150)
]
QUERIES = {f"q{key}": " ".join(RNG.choices("abcdefgh", k=4)) for key in range(8)}
QRELS = {key: {str(each): RNG.randint(0, 3) for each in RNG.sample(range(150), 30)} for key in list(QUERIES)[:6]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    loaded = save_sentence_model(folder, prompts={"query": "q ", "document": "d "}, similarity_fn_name="dot")
    return loaded, {"model": f"hf:{folder}/model", "task": "text-retrieval", "batch_size": 8}


@given(st.permutations(range(130)), st.dictionaries(st.integers(0, 140).map(str), st.integers(-1, 3), min_size=1))
def test_a_rankings_measures_are_trec_evals(order, grades):
    ranking = list(map(str, order[:100]))
    expected = trec_eval({"q": grades}, {"q": {key: 100.0 - rank for rank, key in enumerate(ranking)}})["q"]
    assert measures(ranking, grades) == pytest.approx(expected)


@given(
    st.lists(st.sampled_from([0.0, -0.0, 1.0]) | st.floats(width=32, allow_nan=False), min_size=1, max_size=250),
    st.integers(1, 90),
)
def test_the_best_candidates_are_the_same_however_they_are_cut(values, size):
    keys = keys_of(torch.tensor([values]), torch.arange(len(values)))
    scores, numbers = unpacked(best_of(*map(best_of, reversed(keys.split(size, dim=1)))).numpy()[0])
    assert numbers.tolist() == sorted(range(len(values)), key=lambda number: -values[number])[:100]
    assert scores.tolist() == [values[number] for number in numbers]


def test_search_is_exact_in_blocks_and_uses_the_models_prompts(ranks, model, tmp_path, monkeypatch):
    monkeypatch.setattr(task, "_SCORES_AT_ONCE", 1)
    ended = ranks.succeed("evaluate", **model[1] | {"batch_size": 3}, data=write_beir(tmp_path, CORPUS, QUERIES, QRELS))
    assert ended.result["metrics"] == pytest.approx(retrieval_scores(model[0], CORPUS, QUERIES, QRELS))
    assert (ended.result["samples"], ended.done_by_rank) == (6, [150])
    assert [(row["sample"], len(row["ranking"])) for row in ended.predictions()] == [(key, 100) for key in QRELS]


def test_limit_takes_queries_and_prefixes_replace_the_prompts(ranks, model, tmp_path):
    prefixes = {"query_prefix": "", "document_prefix": "x "}
    ended = ranks.succeed(
        "evaluate", **model[1], data=write_beir(tmp_path, CORPUS, QUERIES, QRELS), limit=1, task_args=prefixes
    )
    documents = model[0].encode([f"x {each['title']} {each['text']}" for each in CORPUS])
    [row] = ended.predictions()
    np.testing.assert_allclose(row["scores"], np.sort(documents @ model[0].encode(QUERIES["q0"]))[:-101:-1], rtol=1e-5)


def test_tables_in_folders_read_like_beirs_own_files(ranks, model, tmp_path):
    expected = ranks.succeed("evaluate", **model[1], data=write_beir(tmp_path / "beir", CORPUS, QUERIES, QRELS)).result
    folder = Path(write_beir(tmp_path / "top/inner", [], QUERIES, {"q7": {"1": 1}}))
    (folder / "corpus.jsonl").unlink()
    (folder / "corpus").mkdir()
    for number, part in enumerate([CORPUS[:70], CORPUS[70:140]]):
        table = pa.Table.from_pylist([each | {"_id": int(each["_id"])} for each in part])
        pq.write_table(table, folder / f"corpus/corpus-0000{number}-of-00002.parquet")
    (folder / "corpus/more").mkdir()
    for copy in ("rest.jsonl", "rest.json"):
        write_rows(folder / "corpus/more" / copy, CORPUS[140:])
    (folder / "qrels/dev.tsv").write_bytes((tmp_path / "beir/qrels/test.tsv").read_bytes().replace(b"\n", b"\r\n"))
    result = ranks.succeed("evaluate", **model[1], data=str(folder.parent), task_args={"split": "dev"}).result
    assert result | {"samples_per_s": 0} == expected | {"samples_per_s": 0}


def test_a_query_that_is_in_the_corpus_does_not_find_itself(ranks, model, tmp_path):
    corpus = [{"_id": key, "text": text} for key, text in {"1": HOSTILE, "2": "b", "3": "c"}.items()]
    data = write_beir(tmp_path, corpus, {"1": HOSTILE, "2": "another"}, {"1": {"3": 1, "9": 1}, "2": {"3": 1}})
    ended = ranks.succeed("evaluate", **model[1], data=data)
    assert [sorted(row["ranking"]) for row in ended.predictions()] == [["2", "3"], ["1", "2", "3"]]
    assert ended.result["warnings"] == ["The corpus lacks 1 relevant document(s), which count as not found"]
    assert HOSTILE in Report(ended.report).text


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("queries.jsonl", None, "has no queries. It must be a folder in BEIR's layout"),
        ("qrels/test.tsv", "q0\t1\t1\n", "needs a header with the column 'query_id'"),
        ("qrels/test.tsv", "query-id\tcorpus-id\tscore\nq0\t1\thigh\n", "Line 2 of"),
        ("qrels/test.tsv", "query-id\tcorpus-id\tscore\nq99\t1\t1\n", "name the query 'q99'"),
        ("qrels/test.tsv", "query-id\tcorpus-id\tscore\nq0\td1\t1\n", "has none of the relevant documents"),
        ("corpus.jsonl", '{"_id": 1, "text": "a"}\n{"_id": "1", "text": "b"}\n', "Documents 1 and 2 of the corpus"),
        ("corpus.jsonl", '{"_id": 1, "text": "a"}\n{"text": "b"}\n', "lacks an id"),
    ],
)
def test_bad_files_are_named(ranks, model, tmp_path, file, content, message):
    data = write_beir(tmp_path, CORPUS[:3], QUERIES, QRELS)
    (tmp_path / file).write_text(content) if content else (tmp_path / file).unlink()
    assert message in ranks.refuse("evaluate", **model[1], data=data)
