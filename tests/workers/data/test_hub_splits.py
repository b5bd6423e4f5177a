"""Which files a hub dataset's subset and split stand for. Each table has one row, which is its own path."""

import json
from contextlib import ExitStack

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from muster.wire.uris import hub_reference
from muster_workers.base.failures import BadInput
from muster_workers.data.datasets import Dataset
from tests.support.inputs import job_inputs

CARD = """---
license: mit
configs:
- config_name: en
  data_files:
  - split: test_matched
    path: en/test_matched-*
  - split: dev
    path: [en/z.csv, ./en/dev/*.csv, en/absent-*]
  - split: validation
    path: en/**/val?.csv
  - split: both
    path: [train.csv, test.csv]
- config_name: de
  data_dir: de
- config_name: fr
  data_dir: fr
  data_files: [b.csv, a.csv]
- config_name: top
  data_files: "*.csv"
---
# A dataset
---
"""
LISTED = ["train.csv", "test.csv", "de/train.csv", "de/test.csv", "fr/a.csv", "fr/b.csv", "fr/c.csv", "en/z.csv"]
LISTED += ["en/test_matched-0.csv", "en/test_matched-1.csv", "en/test_mismatched-0.csv", "en/val1.csv"]
LISTED += ["en/dev/1.csv", "en/dev/.2.csv", "en/dev/deep/3.csv", "en/dev/deep/val2.csv"]
NUMBERED = ["data/hard-00000-of-00002.csv", "data/hard-00001-of-00002-abc.csv", "data/train-00000-of-00001.csv"]


def card(*configs):
    return f"---\nconfigs: [{', '.join(configs)}]\n---\n"


A, B = "{config_name: a, data_files: a.csv}", "{config_name: b, data_files: b.csv, default: true}"

# The expected files are those that `load_dataset` of datasets 5.2.0 reads from the same folders, in its order.
AS_THE_LIBRARY = [
    (CARD, LISTED, "en", "test_matched", ["en/test_matched-0.csv", "en/test_matched-1.csv"]),
    (CARD, LISTED, "en", "dev", ["en/z.csv", "en/dev/1.csv"]),
    (CARD, LISTED, "en", "validation", ["en/dev/deep/val2.csv", "en/val1.csv"]),
    (CARD, LISTED, "en", "both", ["train.csv", "test.csv"]),
    (CARD, LISTED, "de", "test", ["de/test.csv"]),
    (CARD, LISTED, "fr", "train", ["fr/b.csv", "fr/a.csv"]),
    (CARD, LISTED, "top", "train", ["test.csv", "train.csv"]),
    (CARD.replace("\n", "\r\n"), LISTED, "de", "train", ["de/train.csv"]),
    (card(A), ["a.csv", "b.csv"], None, "train", ["a.csv"]),
    (card(A, B), ["a.csv", "b.csv"], None, "train", ["b.csv"]),
    (card(A, "{config_name: default, data_files: b.csv}"), ["a.csv", "b.csv"], None, "train", ["b.csv"]),
    ("# No header", [*NUMBERED, "train.csv", "test/a.csv"], None, "hard", NUMBERED[:2]),
    ("---\nlicense: mit\n---", [*NUMBERED, "train.csv"], "default", "train", NUMBERED[2:]),
    (None, ["train/test.csv", "val/a.csv", "val/b.csv"], None, "validation", ["val/a.csv", "val/b.csv"]),
    (None, ["train/test.csv", "val/a.csv"], None, "train", ["train/test.csv"]),
    (None, ["my_train.csv", "dev-1.csv", "contest.csv", "eval.csv"], None, "validation", ["dev-1.csv"]),
    (None, ["my_train.csv", "dev-1.csv", "contest.csv", "eval.csv"], None, "test", ["eval.csv"]),
    (None, ["a.csv", "more/b.csv"], None, "train", ["a.csv", "more/b.csv"]),
]


def table(path):
    if not path.endswith(".parquet"):
        return f"path,label\n{path},0\n"
    pq.write_table(pa.table({"path": [path]}), sink := pa.BufferOutputStream())
    return bytes(sink.getvalue())


def repository(readme, paths):
    return {path: table(path) for path in paths} | ({"README.md": readme} if readme else {})


def read(uri="hf://datasets/org/set", **choice):
    """Return the first cell of each row, and the warnings."""
    with ExitStack() as cleanup:
        inputs = job_inputs(cleanup)
        dataset = Dataset(inputs, uri, of_images=False, **choice)
        sources = dataset.sources([], None, document=None)
        return [record.cells[0] for source in sources for record in source.records([0])], dataset.warnings


@pytest.mark.parametrize(("readme", "paths", "subset", "split", "expected"), AS_THE_LIBRARY, ids=range(18))
def test_the_files_are_those_that_the_datasets_library_reads(hub, readme, paths, subset, split, expected):
    hub.pages.push("org/set", repository(readme, paths))
    assert read(subset=subset, split=split)[0] == expected


def test_the_standalone_yaml_replaces_the_cards_configs(hub):
    files = repository(card(A), ["a.csv", "b.csv"])
    hub.pages.push("org/set", files | {".huggingface.yaml": f"configs: [{B}]"})
    assert read()[0] == ["b.csv"]
    hub.pages.push("org/set", files | {".huggingface.yaml": "license: mit"})
    assert read()[0] == ["a.csv"]


def test_only_the_card_and_the_chosen_files_are_fetched(hub):
    hub.pages.push("org/set", repository(CARD, LISTED))
    assert read(subset="fr") == (["fr/b.csv", "fr/a.csv"], [])
    assert {each.path.rpartition("/")[2] for each in hub.requests if "/resolve/" in each.path} == {
        "README.md",
        "a.csv",
        "b.csv",
    }


@pytest.mark.parametrize("readme", [None, card("{config_name: a, data_files: ['**/*.json']}")])
def test_the_files_that_the_datasets_library_ignores_are_not_rows(hub, readme):
    paths = ["config.json", "d/a.json", "d/config.json", "d/dataset_info.json", "d/dataset_infos.json", "__old/a.json"]
    files = {path: json.dumps([{"path": path}]) for path in paths}
    hub.pages.push("org/set", repository(readme, []) | files)
    assert read(split="train") == (["d/a.json"], [])
    hub.pages.push("org/set", repository(card("{config_name: a, data_files: [config.json, __old/*]}"), []) | files)
    assert read()[0] == ["config.json", "__old/a.json"]


def test_a_revision_and_a_path_choose_files_without_the_card(hub):
    old = hub.pages.push("org/set", repository("---\n[\n---", [*LISTED, "a b#@.csv"]), "team/v1")
    hub.pages.push("org/set", repository(None, ["new.csv"]))
    assert read("HF://datasets/org/set/")[0] == ["new.csv"]
    assert read(f"hf://datasets/org/set@{old}/de/", split="test")[0] == ["de/test.csv"]
    assert read("hf://datasets/org/set@team%2Fv1/fr/{c,a}.csv")[0] == ["fr/c.csv", "fr/a.csv"]
    assert read("hf://datasets/org/set@team%2Fv1/a b#@.csv")[0] == ["a b#@.csv"]


def test_a_script_is_refused_with_the_way_to_the_hubs_own_copy(hub):
    hub.pages.push("org/set", repository("---\nconfigs: [en, de]\n---\n", ["raw.csv"]) | {"set.py": "raise"})
    copies = ["en/test/0000.parquet", "en/test/0001.parquet", "en/train/0000.parquet", "de/test/0000.parquet"]
    hub.pages.push("org/set", repository(None, copies), "refs/convert/parquet")
    with pytest.raises(BadInput, match=r"its script set\.py.* hf://datasets/org/set@refs/convert/parquet"):
        read()
    assert read("hf://datasets/org/set@refs/convert/parquet", subset="en", split="test")[0] == copies[:2]
    with pytest.raises(BadInput, match=r"several subsets \(de, en\)"):
        read("hf://datasets/org/set@refs/convert/parquet", split="test")


def test_the_hubs_copy_of_a_large_split_is_read_whole_or_said_to_be_partial(hub):
    parts = ["en/test-part0/0000.parquet", "en/test-part0/9999.parquet", "en/test-part1/0000.parquet"]
    start = ["de/partial-train/0000.parquet"]
    hub.pages.push("org/set", repository(None, [*parts, *start, "de/test/0000.parquet"]), "refs/convert/parquet")
    uri = "hf://datasets/org/set@refs/convert/parquet"
    assert read(uri, subset="en", split="test") == (parts, [])
    assert read(uri, subset="de", split="test") == (["de/test/0000.parquet"], [])
    for split in ("train", "partial-train"):
        rows, [warning] = read(uri, subset="de", split=split)
        assert (rows, "only the start of the split 'train'" in warning) == (start, True)


def test_a_number_names_a_subset_and_the_readers_options_are_warned_of(hub):
    readme = card(A, "{config_name: 2020, data_files: b.csv, skiprows: 1, version: 1.0.0}")
    hub.pages.push("org/set", repository(readme, ["a.csv", "b.csv"]))
    rows, [warning] = read(subset="2020")
    assert (rows, warning.endswith("does not apply: `skiprows`")) == (["b.csv"], True)


@pytest.mark.parametrize(
    ("readme", "place", "choice", "message"),
    [
        (CARD, "set", {}, "hf://datasets/org/set holds several subsets (en, de, fr, top); choose one with `subset`"),
        (CARD, "set", {"subset": "es"}, "has no subset 'es'; its subsets are en, de, fr, top"),
        (CARD, "set", {"subset": "en"}, "several splits (both, dev, test_matched, validation)"),
        (CARD, "set", {"subset": "fr", "split": "test"}, "has no split 'test'; its splits are train"),
        (CARD, "set/en", {"subset": "en"}, "`subset` is for a whole dataset"),
        (CARD, "set/fr/d.csv", {}, "has no file or folder 'fr/d.csv'; did you mean"),
        (CARD, "set@v2", {}, "org/set has no revision 'v2'"),
        (CARD, f"set@{'0' * 40}", {}, "org/set has no revision '0000"),
        (CARD, "missing", {}, "The hub has no repository 'org/missing'"),
        (CARD, "a--b", {}, "Cannot get org/a--b from the hub"),
        (None, "set", {"subset": "en"}, "has no subset 'en'; its subsets are default"),
        (card(A), "set", {}, "no file for its split 'train' at 'a.csv'"),
        (card("{config_name: a, data_files: '*.json'}"), "set", {}, "none matches its card's *.json"),
        (card("{config_name: a, data_files: '**.csv'}"), "set", {}, "pattern '**.csv' is invalid"),
        (card("{config_name: a, data_files: [{split: test}]}"), "set", {}, "invalid `configs.0.data_files.0.path`"),
        (card("{config_name: a"), "set", {}, "Cannot read the YAML header"),
    ],
    ids=range(16),
)
def test_a_refusal_says_what_there_is(hub, readme, place, choice, message):
    hub.pages.push("org/set", repository(readme, LISTED))
    with pytest.raises(BadInput) as refusal:
        read(f"hf://datasets/org/{place}", **choice)
    assert message in str(refusal.value)


@pytest.mark.parametrize("tail", ["", "@v1.0", "@refs/pr/3/a/b.csv", "@a%2Fb/c", "@refs/convert/parquet", "/a@b/c"])
def test_a_uri_means_what_it_does_to_the_hubs_client(tail):
    from huggingface_hub import parse_hf_uri

    theirs = parse_hf_uri(uri := f"hf://datasets/org/set{tail}")
    assert (
        hub_reference(uri) == hub_reference(hub_reference(uri).uri) == (theirs.id, theirs.revision, theirs.path_in_repo)
    )
