import datetime
import hashlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from muster.errors import BadRequest
from muster.wire.requests import parse_job
from muster_workers.kinds.predict.shards import shard_name
from tests.support.generators import generated, save_generator, write_rows
from tests.support.site import png
from tests.support.tiny_heads import save_bert
from tests.support.tiny_models import save_text_classifier

TEXTS = [" ".join("abcdefg"[: 1 + number % 7]) + f" {number}" for number in range(40)]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    save_bert(folder := tmp_path_factory.mktemp("model"))
    return {"model": f"hf:{folder}", "task": "feature-extraction", "batch_size": 4}


@pytest.fixture
def params(embedder, tmp_path):
    rows = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
    return embedder | {"data": write_rows(tmp_path / "texts.jsonl", rows)}


@pytest.fixture
def images(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(6):
        (folder / f"{number}.png").write_bytes(png(number))
    return folder


def test_shards_are_in_order_and_have_the_kept_columns_between_index_and_outputs(ranks, params):
    ended = ranks.succeed("predict", **params, keep=["text", "id", "sample"])
    names = sorted(ended.artifacts)
    assert names == [f"predictions/{number:05}.parquet" for number in range(10)]
    assert [list(row.values())[:4] for row in ended.predictions()] == [
        [number, text, number, f"line {number + 1}"] for number, text in enumerate(TEXTS)
    ]
    schema = pq.read_schema(pa.BufferReader(ended.read(names[0])))
    assert schema.field(-1) == pa.field("embedding", pa.list_(pa.float32(), 16))
    joined = "".join(hashlib.sha256(ended.read(name)).hexdigest() for name in names)
    assert ended.result["predictions_sha256"] == hashlib.sha256(joined.encode()).hexdigest()
    assert (ended.result["samples"], ended.result["shards"], ended.result["dataset"]) == (40, 10, f"job://{ended.id}")
    without = ranks.succeed("predict", **params).predictions()
    assert without == [{name: row[name] for name in ("index", "embedding")} for row in ended.predictions()]


def test_shards_sort_in_order_however_many_there_are():
    assert [shard_name(number, 100_001)[12:] for number in (99_999, 100_000)] == ["099999.parquet", "100000.parquet"]


def test_kept_columns_have_their_own_types_in_every_shard(ranks, embedder, tmp_path):
    columns = {
        "text": TEXTS,
        "when": pa.array([datetime.datetime(2020, 1, 1 + number % 9) for number in range(40)], pa.timestamp("ms")),
        "rare": pa.array([None] * 39 + [7], pa.int16()),
        "raw": [text.encode() for text in TEXTS],
        "nested": [{"tags": [text]} for text in TEXTS],
    }
    pq.write_table(table := pa.table(columns), tmp_path / "texts.parquet")
    ended = ranks.succeed("predict", **embedder, data=str(tmp_path / "texts.parquet"), keep=list(columns))
    shards = [pq.read_table(pa.BufferReader(ended.read(name))) for name in sorted(ended.artifacts)]
    assert pa.concat_tables(shards).select(list(columns)).equals(table)


def test_a_retry_does_only_what_is_missing(ranks, params, capsys):
    first = ranks.succeed("predict", **params, job_id="cut-short")
    [lost] = Path(ranks.store).glob("**/cut-short/**/3.json")
    lost.unlink()
    capsys.readouterr()
    for again in ({"job_id": "cut-short", "attempt": 2}, {"retry_of": first}):
        assert ranks.succeed("predict", **params, **again).hashes() == first.hashes()
    log = capsys.readouterr().out
    assert (log.count(" done: "), log.count(" reused: ")) == (1, 19)


def test_a_retry_sees_that_a_file_behind_a_url_has_changed(ranks, cnn, site, tmp_path):
    model = cnn[0] | {"task": "feature-extraction"}
    data = write_rows(tmp_path / "urls.jsonl", [{"url": (url := site.add("a", png(1)))}])
    first = ranks.succeed("predict", **model, data=data)
    site.pages[url.removeprefix(site.root)] = png(2)
    retry, anew = (ranks.succeed("predict", **model, data=data, retry_of=each) for each in (first, None))
    assert first.hashes() != retry.hashes() == anew.hashes()


def test_one_image_is_a_dataset_of_one(ranks, cnn, images, site):
    params = cnn[0] | {"keep": ["sample"], "batch_size": 1}
    among = ranks.succeed("predict", **params | {"data": str(images)}).predictions()[3]
    for data in (str(images / "3.png"), site.add("3.png", png(3))):
        assert ranks.succeed("predict", **params | {"data": data}).predictions() == [among | {"index": 0}]
    assert "label" in ranks.refuse("evaluate", **cnn[0] | {"data": str(images / "3.png")})


def test_an_unreadable_sample_is_listed_and_leaves_a_gap(ranks, cnn, images):
    (images / "2.png").write_bytes(b"no image")
    params = cnn[0] | {"data": str(images), "keep": ["sample", "image"]}
    assert "Cannot predict the sample 2.png" in ranks.refuse("predict", **params)
    ended = ranks.succeed("predict", **params, max_skipped=1, output=str(images.with_name("out")))
    assert pq.read_table(images.with_name("out")).to_pylist() == ended.predictions()
    assert [(row["index"], row["sample"], row["image"]) for row in ended.predictions()] == [
        (number, f"{number}.png", png(number)) for number in (0, 1, 3, 4, 5)
    ]
    assert [row["sample"] for row in ended.rows("skipped.parquet")] == ["2.png"]


def test_predictions_are_another_jobs_data_also_in_their_output(ranks, params, tmp_path):
    first = ranks.succeed("predict", ranks=3, **params, keep=["text"], output=str(output := tmp_path / "out"))
    copied = {str(file.relative_to(output)): file.read_bytes() for file in output.rglob("*.parquet")}
    assert copied == {name: first.read(name) for name in first.artifacts}
    assert (first.result["dataset"], pq.read_table(output)["text"].to_pylist()) == (str(output), TEXTS)
    for data in (f"job://{first.id}", str(output)):
        second = ranks.succeed("predict", **params | {"data": data}, keep=["text"])
        assert (second.hashes(), second.result["warnings"]) == (first.hashes(), first.result["warnings"])


def test_an_output_takes_the_same_predictions_again_but_no_others(ranks, params, tmp_path):
    params |= {"output": str(output := tmp_path / "out")}
    for _ in range(2):
        ranks.succeed("predict", **params)
    before = {file: file.read_bytes() for file in output.rglob("*") if file.is_file()}
    assert "from another model, other data or other params" in ranks.refuse("predict", **params, keep=["id"])
    (output / "_SUCCESS").unlink()
    assert "holds predictions/, which is not from this job" in ranks.refuse("predict", **params)
    assert all(file.read_bytes() == content for file, content in before.items() if file.suffix)


def test_a_custom_tasks_shards_get_one_schema(ranks, params, tmp_path):
    code = "def f(model, batch): return {'half': [n / 2 if n > 35 else n or None for n in batch['id']]}"
    (tmp_path / "own.py").write_text(code)
    params |= {"task": "custom", "code": str(tmp_path / "own.py"), "entrypoint": "own:f"}
    first = ranks.succeed("predict", **params)
    schemas = {pq.read_schema(pa.BufferReader(first.read(name))).field("half").type for name in first.artifacts}
    assert (schemas, first.predictions()[37]["half"]) == ({pa.float64()}, 18.5)
    assert ranks.succeed("predict", **params, retry_of=first).hashes() == first.hashes()


def test_labels_in_the_data_are_not_taken_for_the_input(ranks, tmp_path):
    params = save_text_classifier(tmp_path, 5)
    (data := Path(params["data"])).write_text(data.read_text().replace("text,label", "review,label"))
    ended = ranks.succeed("predict", **params, keep=["label"], classes=["bad", "good"])
    assert ended.result["columns"] == {"input": "review"}
    assert list(ended.result["fields"]) == ["index", "label", "prediction", "score", "prediction_name"]


def test_shots_have_answers_though_the_data_has_none(ranks, tmp_path):
    model, tokenizer = save_generator(tmp_path / "model")
    shots = write_rows(tmp_path / "shots.jsonl", [{"q": "one", "choices": ["x", "y"], "answer": "B"}])
    data = write_rows(tmp_path / "data.jsonl", [{"q": "two", "choices": ["u", "v"]}])
    params = {"model": f"hf:{tmp_path}/model", "data": data}
    prompt = {"template": "Q {q}:", "target": "{answer}", "shots": 1, "shots_data": shots}
    [chosen] = ranks.succeed("predict", **params, task="multiple-choice", prompt=prompt).predictions()
    assert chosen["prompt"] == "Q one: y\n\nQ two:"
    generation = {"max_new_tokens": 5}
    [row] = ranks.succeed(
        "predict", **params, task="text-generation", prompt=prompt, generation=generation
    ).predictions()
    assert row["output"] == generated(model, tokenizer, "Q one: B\n\nQ two:", 5)[0]


def test_generated_answers_can_be_scored_later(ranks, tmp_path):
    model, tokenizer = save_generator(tmp_path / "model")
    rows = [
        {"prompt": text, "answer": ["no", generated(model, tokenizer, "a", 3)[0].strip()], "odd": odd}
        for text, odd in [("a", 1), ("b c", {})]
    ]
    params = {"task": "text-generation", "data": write_rows(tmp_path / "data.jsonl", rows), "keep": ["answer", "odd"]}
    first = ranks.succeed(
        "predict", model=f"hf:{tmp_path}/model", **params, generation={"max_new_tokens": 3}, batch_size=1
    )
    assert [row["odd"] for row in first.predictions()] == ["1", "{}"]
    scored = ranks.succeed("evaluate", model="recorded:output", task="text-generation", data=f"job://{first.id}")
    assert [row["exact_match"] for row in scored.predictions()] == [True, False]


def test_a_kept_column_must_exist_and_not_hide_an_output(ranks, params, tmp_path):
    assert "has no column 'idd'; did you mean 'id'?" in ranks.refuse("predict", **params, keep=["idd"])
    params["data"] = write_rows(tmp_path / "old.jsonl", [{"text": "a", "embedding": 1}])
    assert "also an output" in ranks.refuse("predict", **params, keep=["embedding"])


@pytest.mark.parametrize(
    ("kind", "params", "message"),
    [
        ("evaluate", {}, "not a task of `evaluate`, but of `predict`"),
        ("predict", {"task": "lm-eval", "data": None, "task_args": {"tasks": "piqa"}}, "but of `evaluate`"),
        ("predict", {"keep": ["index"]}, "cannot name `index`"),
        ("predict", {"resamples": 5}, "resamples"),
        ("predict", {"output": "https://example.com/out"}, "must be a folder"),
        ("predict", {"task": "text-generation", "task_args": {"metrics": "f1"}}, "are for `evaluate`"),
        ("predict", {"task": "text-generation", "model": "recorded:output"}, "has made its predictions already"),
        ("predict", {"task": "text-retrieval", "keep": ["title"]}, "`keep` and `slices` are not for"),
    ],
)
def test_what_cannot_work_is_refused_at_submit(kind, params, message):
    with pytest.raises(BadRequest, match=message):
        parse_job({"kind": kind, "params": {"model": "hf:a/b", "task": "feature-extraction", "data": "/data"} | params})
