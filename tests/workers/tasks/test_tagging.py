import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics.sequence_labeling import get_entities

from muster_workers.tasks.token_classification.entities import entities_in
from muster_workers.tasks.token_classification.listing import words_in
from tests.support.field_scores import seqeval_scores, tags_of
from tests.support.generators import write_rows
from tests.support.reports import HOSTILE, Report
from tests.support.tiny_heads import TAGS, save_bert

RNG = random.Random(0)
WORDS = [["".join(RNG.choices("abcdef", k=RNG.randint(1, 3))) for _ in range(RNG.randint(2, 9))] for _ in range(12)]
WORDS[1][0], WORDS[2][1] = "#", "#tag"
LABELS = [RNG.choices(TAGS, k=len(words)) for words in WORDS]
SENTENCES = [list(zip(words, tags, strict=True)) for words, tags in zip(WORDS, LABELS, strict=True)]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    loaded = save_bert(folder := tmp_path_factory.mktemp("tagger"), "ForTokenClassification", TAGS)
    expected = seqeval_scores(LABELS, [tags_of(*loaded, words) for words in WORDS])
    assert min(expected.values()) > 0
    return {"model": f"hf:{folder}", "task": "token-classification"}, pytest.approx(expected), loaded


def conll(line, head="", end="\n"):
    blocks = ("".join(line.format(n=n, w=w, t=t) + end for n, (w, t) in enumerate(each, 1)) for each in SENTENCES)
    return end.join(head + block for block in blocks)


def table(words=list, tags=list):
    return [{"tokens": words(own), "ner_tags": tags(labels)} for own, labels in zip(WORDS, LABELS, strict=True)]


@given(st.lists(st.sampled_from(["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in ("X", "Y-Z"))])))
def test_entities_are_seqevals(tags):
    expected = [(kind, first, last + 1) for kind, first, last in get_entities(tags)]
    assert entities_in(tags) == expected == entities_in([each.replace("E-", "L-").replace("S-", "U-") for each in tags])


def test_tags_without_a_prefix_are_joined_unless_they_are_parts_of_speech():
    assert entities_in(["org", "org", "O"]) == [("org", 0, 2)]
    assert entities_in(["NOUN", "NOUN"], joins_bare_tags=False) == [("NOUN", 0, 1), ("NOUN", 1, 2)]


def test_running_text_is_cut_around_punctuation():
    assert words_in("In Paris, हिन्दी 北京") == ["In", "Paris", ",", "हिन्दी", "北", "京"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("eng.testb", "-DOCSTART- -X- -X- O\n\n" + conll("{w} NN I-NP {t}")),
        ("test.txt", "\ufeff" + conll("{w} {t} ", end="\r\n") + "\r\n\r\n"),
        ("engtest.bio", conll("{t}\t{w}")),
        ("test.tsv", conll("{w}\t{t}").rstrip()),
        ("test.iob2", conll("{n}\t{w}\t{t}\tO\t-", "# sent_id = 1\n# a b c d\n")),
        ("test.conll", conll("{w} _ _ {t}", "# id 5f domain=en\n")),
        ("test.csv", "tokens,tags\n" + "".join(f'"{row["tokens"]}","{row["ner_tags"]}"\n' for row in table())),
        (
            "numpy.csv",
            "tokens,tags\n" + "".join(f'"{row["tokens"]}","{row["ner_tags"]}"\n' for row in table(np.array, np.array)),
        ),
        ("spaces.tsv", "text\ttags\n" + "".join("\t".join(row.values()) + "\n" for row in table(" ".join, " ".join))),
    ],
    ids=lambda value: value[:10],
)
def test_files_as_they_are_published_give_seqevals_scores(ranks, tagger, tmp_path, name, content):
    (tmp_path / name).write_text(content, newline="")
    ended = ranks.succeed("evaluate", **tagger[0], data=str(tmp_path / name))
    assert [row["words"] for row in ended.predictions()] == WORDS
    assert ended.result["metrics"] == tagger[1]


def test_numbered_tags_go_by_the_datas_own_names_and_are_refused_without_any(ranks, tagger, tmp_path):
    names = TAGS[::-1]
    rows = table(tags=lambda tags: list(map(names.index, tags)))
    features = {"ner_tags": {"_type": "List", "feature": {"_type": "ClassLabel", "names": names}}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), tmp_path / "test.parquet")
    assert ranks.succeed("evaluate", **tagger[0], data=str(tmp_path / "test.parquet")).result["metrics"] == tagger[1]
    params = tagger[0] | {"data": write_rows(tmp_path / "test.jsonl", rows)}
    assert "numbers without names" in ranks.refuse("evaluate", **params)
    label_map = {str(number): name for number, name in enumerate(names)}
    assert ranks.succeed("evaluate", **params, label_map=label_map).result["metrics"] == tagger[1]
    write_rows(tmp_path / "test.jsonl", table(tags=lambda tags: list(map(TAGS.index, tags))))
    assert ranks.succeed("evaluate", **params, classes=TAGS).result["metrics"] == tagger[1]


def test_label_map_translates_types(ranks, tagger, tmp_path):
    rows = table(tags=lambda tags: [each.replace("PER", "person").replace("LOC", "place") for each in tags])
    params = tagger[0] | {"data": write_rows(tmp_path / "test.jsonl", rows)}
    assert "none of the data's types, such as 'person'" in ranks.refuse("evaluate", **params)
    params["label_map"] = {"person": "PER", "place": "LOC"}
    assert ranks.succeed("evaluate", **params).result["metrics"] == tagger[1]
    assert "did you mean 'PER'?" in ranks.refuse("evaluate", **params, task_args={"types": "PERS"})


def test_each_word_of_a_long_sentence_goes_by_the_window_around_it(ranks, tagger, tmp_path):
    words = RNG.choices("abcdef", k=76)  # The windows have 46 words, and the second starts at word 30.
    data = write_rows(tmp_path / "long.jsonl", [{"tokens": [*words, "\u200b"]}])
    [row] = ranks.succeed("predict", **tagger[0], data=data).predictions()
    assert row["tags"] == [*tags_of(*tagger[2], words[:46])[:38], *tags_of(*tagger[2], words[30:])[8:], "O"]
    first = row["entities"][0]
    assert first["text"] == " ".join(words[first["start"] : first["end"]])


def test_a_byte_level_tokenizer_sees_each_word_after_a_space(ranks, tmp_path):
    vocabulary = {each: index for index, each in enumerate(["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *"abcdef"])}
    transformers.RobertaTokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.RobertaConfig(**sizes, vocab_size=12, id2label=dict(enumerate(TAGS)), initializer_range=0.5)
    (model := transformers.RobertaForTokenClassification(config).eval()).save_pretrained(tmp_path)
    data = write_rows(tmp_path / "words.jsonl", [{"tokens": list("abcdef")}])
    [row] = ranks.succeed("predict", model=f"hf:{tmp_path}", task="token-classification", data=data).predictions()
    tokens = torch.tensor([[0, *(each for letter in range(6, 12) for each in (5, letter)), 2]])
    assert row["tags"] == [TAGS[each] for each in model(tokens).logits[0, 1:-1:2].argmax(dim=1)]


def test_running_text_loses_no_line_and_kept_lists_stay_lists(ranks, tagger, tmp_path):
    (tmp_path / "lines.txt").write_text("a, b\nc d\n")
    assert [
        row["words"] for row in ranks.succeed("predict", **tagger[0], data=str(tmp_path / "lines.txt")).predictions()
    ] == [["a", ",", "b"], ["c", "d"]]
    (tmp_path / "lines.csv").write_text("a b\nc d\n")
    assert "add a header row if it has none" in ranks.refuse("predict", **tagger[0], data=str(tmp_path / "lines.csv"))
    first = ranks.succeed(
        "predict", **tagger[0], data=write_rows(tmp_path / "a.jsonl", table()), keep=["tokens", "ner_tags"]
    )
    again = ranks.succeed("evaluate", **tagger[0], data=f"job://{first.id}", columns={"label": "ner_tags"})
    assert again.result["metrics"] == tagger[1]


def test_words_stay_text_in_the_report(ranks, tagger, tmp_path):
    data = write_rows(tmp_path / "test.jsonl", [{"tokens": [HOSTILE[:30], "a"], "tags": [f"B-{HOSTILE}", "B-PER"]}])
    assert HOSTILE[:30] + HOSTILE in Report(ranks.succeed("evaluate", **tagger[0], data=data).report).text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("test.conll", "a O\nb O\n\nc d B-PER\n", "Line 4 of"),
        ("test.conll", "\n", "is empty"),
        ("test.jsonl", '{"tokens": ["a"], "tags": ["O", "O"]}', "it has 1 words, but 2 tags"),
        ("test.csv", "words,tags\n" + "a,O\n" * 3, "Each row of the data has one word"),
    ],
)
def test_bad_input_is_named(ranks, tagger, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    assert message in ranks.refuse("evaluate", **tagger[0], data=str(tmp_path / name))


def test_a_file_without_empty_lines_is_refused_at_a_documents_limit(ranks, tagger, tmp_path):
    (data := tmp_path / "test.conll").write_text(f"{'a' * 1021} O\n" * (2**14 + 9))
    assert "sentence at line 16385 of" in ranks.refuse("evaluate", **tagger[0], data=str(data))
