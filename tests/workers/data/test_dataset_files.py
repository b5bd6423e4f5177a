"""Every file of a folder and every member of an archive is read, counted or refused."""

import gzip
import io
import json
import pickle
import tarfile
import zipfile
from contextlib import closing
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from pydantic import TypeAdapter

from muster.wire.uris import DataUri, checked_uri
from muster_workers.base.failures import BadInput
from muster_workers.data.archives import unzip
from muster_workers.data.cell_refs import CellReader, CellRef, Unreadable
from muster_workers.data.datasets import Dataset
from muster_workers.data.formats import conll
from muster_workers.data.formats.delimited import Column
from muster_workers.data.formats.registry import TABLE_SUFFIXES
from muster_workers.data.formats.webdataset import index_shard
from muster_workers.data.schemes.registry import SCHEMES
from muster_workers.data.shards import OWN_COLUMNS
from muster_workers.data.text import LONGEST_CELL, decoded
from tests.support.inputs import job_inputs


class Read:
    """Writes the files, and reads all columns of all samples. A file that is given no content holds its own name."""

    def __init__(self, folder, files, at="", of_images=True, document=None, needed=(), **options):
        for name in files:
            content = files[name] if isinstance(files, dict) and files[name] is not None else name
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        inputs = job_inputs()
        self.dataset = Dataset(inputs, str(folder / at), of_images=of_images, **options)
        self.sources = list(self.dataset.sources(needed, partial(index_shard, inputs), document=document))
        self.rows = []
        with closing(CellReader(inputs)) as reader:
            for source in self.sources:
                for record in source.records(range(len(source.columns))):
                    cells = [next(reader.read([cell])) if isinstance(cell, CellRef) else cell for cell in record.cells]
                    self.rows.append(dict(zip(source.columns, cells, strict=True)))
        self.warnings = " ".join(self.dataset.warnings).replace(str(folder), "DATA")

    def column(self, name):
        return [row[name] for row in self.rows]


def tar(*members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for member in members:
            name, content = (member, member.encode()) if isinstance(member, str) else member
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def arrow(columns, opener=pa.ipc.new_stream, metadata=None):
    table = pa.table(columns, metadata=metadata)
    with opener(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 2)
    return file.getvalue()


def saved(folder, **parts):
    state = {"_data_files": [{"filename": f"{name}.arrow"} for name in parts]}
    info = {"features": {"label": {"names": ["neg", "pos"], "_type": "ClassLabel"}}}
    files = {
        f"{folder}{name}.arrow": arrow({"text": texts, "label": [0] * len(texts)}) for name, texts in parts.items()
    }
    return files | {f"{folder}state.json": json.dumps(state), f"{folder}dataset_info.json": json.dumps(info)}


BOOK = "One line,\nwrapped.\n \n\nNext\x0cpage\rgoes on\n"


@pytest.mark.parametrize("saved_as", [BOOK.encode(), BOOK.replace("\n", "\r\n").encode("utf-16")])
@pytest.mark.parametrize(
    ("document", "texts"),
    [
        ("file", [BOOK]),
        ("paragraph", ["One line,\nwrapped.", "Next\x0cpage\rgoes on"]),
        ("line", ["One line,", "wrapped.", "Next\x0cpage\rgoes on"]),
    ],
)
def test_plain_text_is_cut_into_the_documents_that_were_asked_for(tmp_path, saved_as, document, texts):
    read = Read(tmp_path, {"a/book.txt": saved_as}, "a/book.txt", document=document)
    assert (read.column("text"), read.sources[0].row_is) == (texts, document)
    assert decoded(saved_as, None) == BOOK
    if document != "file":
        assert Read(tmp_path, {}, of_images=False, document=document).column("text") == texts


def test_a_document_past_the_limit_is_refused(tmp_path):
    with pytest.raises(BadInput, match="`document: paragraph`"):
        Read(tmp_path, {"a.txt": "a\n" * (LONGEST_CELL // 2 + 1)}, document="file")


def test_a_samples_own_file_follows_the_rule_for_encodings():
    assert decoded("večer\r\n".encode("cp1250"), "cp1250") == "večer\n"
    with pytest.raises(Unreadable, match=r"line 2 of its file is not valid UTF-8.*`encoding`"):
        decoded("dobry\nvečer".encode("cp1250"), None)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (tar("a.png", "a.cls", *["b.png", "b.cls"] * 3, "c.png", "c.cls"), "3 members called 'b.png'"),
        (tar("a.png", "a.PNG"), "2 members called 'a.png'"),
        (tar("a.txt", "a.txt.gz"), "2 members called 'a.txt'"),
        (tar("a.png", "a.cls", "b.png", "b.cls", "a.png", "a.cls"), "the key 'a' do not follow each other"),
        (tar("a.1.png", "a.1.cls", "a.2.jpg", "a.2.cls"), "a key ends at the first dot"),
        (tar("a.txt", "a.v2.txt", "b.txt"), "a key ends at the first dot"),
        (tar(("a.cls", "kočka".encode("cp1250"))), "'a.cls' of .* pass the file's `encoding`"),
        (tar("a.txt") + tar("b.txt"), "more follows its end"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_shard_whose_samples_would_merge_or_vanish_is_refused(tmp_path, content, words):
    with pytest.raises(BadInput, match=words):
        Read(tmp_path, {"s.tar": content})


def test_members_that_are_no_samples_are_counted(tmp_path):
    content = tar("README", "._a.jpg", "a.JPG", "a.mask.png", "a.cls", "b.jpg", "b.cls", "b.json", "c", "d/.png")
    read = Read(tmp_path, {"s.tar": content})
    assert read.column("image") == [b"a.JPG", b"b.jpg"]
    assert "Left out 2 member(s) of DATA/s.tar with no key or extension, such as 'c'" in read.warnings
    assert "1 sample(s) of DATA/s.tar have a second file of one kind, such as 'a.mask.png'" in read.warnings
    assert "The JSON of 1 sample(s) of DATA/s.tar, such as 'b', gives no columns" in read.warnings


def test_a_member_that_every_sample_has_is_a_column(tmp_path):
    read = Read(tmp_path, {"s.tar": tar("a.left.png", "a.right.png", "b.left.png", "b.right.png")})
    assert (read.column("right.png"), read.warnings) == ([b"a.right.png", b"b.right.png"], "")


@pytest.mark.parametrize("compress", [False, "gz"])
def test_what_webdataset_writes_is_read(tmp_path, compress):
    long = "word " * 20_000
    with webdataset.TarWriter(file := io.BytesIO(), compress=compress) as writer:
        for key, text in enumerate(["short", long]):
            cells = {"txt.gz": text, "cls": 1, "cls2": 2, "index": key, "json.gz": {"n": long}, "png.gz": b"pixels"}
            writer.write({"__key__": str(key), **cells})
    same = {"label": "1", "cls2": "2", "n": long, "image": b"pixels"}
    assert Read(tmp_path, {"s.tar": file.getvalue()}).rows == [
        same | {"text": "short", "index": "0"},
        same | {"text": long.encode(), "index": "1"},
    ]


def test_a_damaged_gzip_member_costs_only_its_sample(tmp_path):
    whole = gzip.compress(b"text")
    first, second = Read(tmp_path, {"s.tar": tar(("a.txt.gz", whole[:-4]), ("b.txt.gz", whole))}).column("text")
    assert (type(first), second) == (Unreadable, "text")


def test_a_zip_with_two_members_of_one_name_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("cat/1.png", "one")
        archive.writestr("./cat/1.png", "another")
    with pytest.raises(BadInput, match=r"2 members called 'cat/1\.png'"):
        unzip(tmp_path / "a.zip", "a.zip", tmp_path / "out", lambda: None)


FIVE = dict.fromkeys(f"i/{number}.png" for number in range(5))


def by_path(*images):
    """Columns as `datasets` has them for images that stay in their own files."""
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    return {"image": pa.array([{"path": image} for image in images], kind), "label": ["cat"] * len(images)}


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (FIVE | {"metadata.csv": "file_name,label\ni/0.png,a\n./i\\1.png,b\n"}, "3 other file(s) of DATA, such as i/2"),
        (FIVE | {"labels.jsonl": '{"files": ["i/0.png", "i/1.png"]}'}, "3 other file(s) of DATA, such as i/2"),
        (FIVE | {"t.parquet": arrow(by_path("i/0.png", "i/1.png"), pq.ParquetWriter)}, "3 other file(s)"),
        (FIVE | {"t.arrow": arrow(by_path("i/0.png", "i/1.png"))}, "3 other file(s)"),
        ({"clips.csv": "audio\na.wav\n", "a.wav": None, "b.wav": None}, "1 other file(s) of DATA, such as b.wav"),
        ({"metadata.csv": "a\n1\n", "metadata.jsonl": "{}"}, "1 other file(s) of DATA, such as metadata.jsonl"),
        (FIVE | {"0.tar": tar("a.txt"), "0.parquet": None, "0_stats.json": "{}"}, "5 other file(s)"),
        ({"a.arrow": arrow({"a": [1]}), f"cache-{'0' * 16}.arrow": None}, "1 other file(s) of DATA, such as cache-0"),
        (saved("", a=["x"]) | {"cache-1.arrow": None}, "1 other file(s) of DATA, such as cache-1.arrow"),
    ],
)
def test_files_that_are_not_read_are_counted(tmp_path, files, words):
    assert Read(tmp_path, files).warnings.startswith(f"Left out {words}")


@pytest.mark.parametrize("at", ["", "0000{0..1}.tar"])
def test_rows_that_img2dataset_lost_draw_a_warning(tmp_path, at):
    stats = json.dumps({"count": 3, "successes": 1})
    files = {"00000.tar": tar("a.png"), "00001.tar": tar("b.png"), "00000_stats.json": stats, "00001_stats.json": stats}
    read = Read(tmp_path, files, at)
    assert (read.dataset.missing, "did not get 4 of its rows" in read.warnings) == (4, True)


def test_a_saved_dataset_is_read_in_the_order_of_its_state(tmp_path):
    read = Read(tmp_path, saved("", z=["1", "2", "3"], a=["4"]))
    assert (read.column("text"), read.warnings) == (["1", "2", "3", "4"], "")
    assert read.sources[0].class_names("label") == ["neg", "pos"]


@pytest.mark.parametrize("opener", [pa.ipc.new_stream, pa.ipc.new_file])
def test_an_arrow_files_images_are_found_in_any_order(tmp_path, opener):
    images = [{"bytes": bytes([number]), "path": None} for number in range(5)]
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["neg", "pos"]}}}})}
    [source] = Read(tmp_path, {"a.arrow": arrow({"image": images, "label": [0] * 5}, opener, metadata)}).sources
    refs, order = [record.cells[0] for record in source.records([0])], [4, 0, 1, 3, 2]
    inputs = job_inputs()
    with closing(CellReader(inputs)) as reader:
        assert list(reader.read([refs[row] for row in order])) == [images[row] for row in order]
    assert source.class_names("label") == ["neg", "pos"]


STREAM = arrow({"text": list("abcde")})


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.arrow": STREAM[:-8]}, "cut short"),
        ({"a.arrow": STREAM * 2}, "more follows"),
        ({"a.arrow": STREAM[:-20]}, "as Arrow"),
        ({"a.arrow": STREAM.replace(b"\2\0\0\0\0\0\0\0ab", b"\2\0\0\7\0\0\0\0ab")}, "as Arrow"),
        ({"a.arrow": "version https://git-lfs.github.com/spec/v1"}, "as Arrow"),
        ({"a.arrow": STREAM, "state.json": '{"_data_files": [{"filename": "b.arrow"}]}'}, "which is not there"),
    ],
)
def test_a_damaged_arrow_dataset_is_refused(tmp_path, files, words):
    with pytest.raises(BadInput, match=words):
        Read(tmp_path, files)


def named(*images):
    return "file_name,label\n" + "".join(f"{image},cat\n" for image in images)


CAT, DOG = "text,label\na,cat\n", "text,label\nb,dog\n"
WITH_SPLITS = {
    "class folders": ["train/dog/1.png", "train/cat/2.png", "test/cat/3.png", "test/README.md"],
    "with a class called train": ["train/train/1.png", "train/cat/2.png", "test/cat/3.png"],
    "in one more folder": ["pets/train/dog/1.png", "pets/test/cat/3.png"],
    "within each class": ["dog/train/1.png", "cat/train/2.png", "cat/test/3.png"],
    "in the files' names": ["dog/train_1.png", "cat/test_3.png"],
    "of texts": ["train/dog/1.txt", "Testing set/cat/3.txt"],
    "tables": {"train.csv": DOG, "test.csv": CAT},
    "folders of tables": {"train/a.csv": DOG, "eval/a.csv": CAT},
    "the hub's": {"data/extra-00000-of-00001.csv": DOG, "data/test-00000-of-00001.csv": CAT},
    "shards": {"a-train-0.tar": tar(("a.cls", b"dog")), "a-test-0.tar": tar(("a.cls", b"cat"))},
    "metadata in each": dict.fromkeys(["train/1.png", "test/3.png"])
    | {"train/metadata.csv": named("1.png"), "test/metadata.csv": named("3.png")},
    "metadata for all": dict.fromkeys(["train/1.png", "test/3.png"])
    | {"metadata.csv": named("train/1.png", "test/3.png")},
    "Parquet metadata for all": dict.fromkeys(["train/1.png", "test/3.png"])
    | {"metadata.parquet": arrow(by_path("train/1.png", "test/3.png"), pq.ParquetWriter)},
    "a table for each folder": dict.fromkeys(["train_images/1.png", "test_images/3.png"])
    | {"train.csv": named("train_images/1.png"), "test.csv": named("test_images/3.png")},
    "a table for each split": dict.fromkeys(["train/1.png", "test/3.png"])
    | {"train.csv": named("train/1.png"), "test.csv": named("test/3.png")},
}


@pytest.mark.parametrize("layout", WITH_SPLITS)
def test_a_folder_with_splits_is_refused_until_one_is_chosen(tmp_path, layout):
    with pytest.raises(BadInput, match=r"several splits \(\w+, \w+\); choose one with `split`"):
        Read(tmp_path, WITH_SPLITS[layout])
    with pytest.raises(BadInput, match=r"no split 'validation'; its splits are \w+, \w+$"):
        Read(tmp_path, {}, split="validation")
    read = Read(tmp_path, {}, split="test")
    assert (read.column("label"), read.warnings) == (["cat"], "")


def test_lists_above_the_class_folders_of_texts_are_counted(tmp_path):
    files = ["vocabulary.txt", "train/pos/1.txt", "test/urls.txt", "test/neg/2.txt", "test/pos/3.txt"]
    read = Read(tmp_path, files, of_images=False, split="test")
    assert (read.column("label"), read.warnings[:24]) == (["neg", "pos"], "Left out 2 other file(s)")


def test_a_dataset_dicts_splits_may_have_any_name(tmp_path):
    files = saved("easy/", a=["1"]) | saved("hard/", a=["2"]) | {"dataset_dict.json": '{"splits": ["easy", "hard"]}'}
    with pytest.raises(BadInput, match=r"several splits \(easy, hard\)"):
        Read(tmp_path, files)
    read = Read(tmp_path, {}, split="hard")
    assert (read.column("text"), read.warnings) == (["2"], "")


def test_a_split_is_found_by_its_meaning_unless_two_have_it(tmp_path):
    assert Read(tmp_path, {"train.csv": DOG, "dev.csv": CAT}, split="validation").column("label") == ["cat"]
    read = Read(tmp_path, {"val.csv": DOG, "more.csv": DOG}, split="dev")
    assert (read.column("label"), read.warnings) == (["cat"], "Left out 1 other file(s) of DATA, such as more.csv")
    with pytest.raises(BadInput, match="its splits are dev, train, val"):
        Read(tmp_path, {}, split="validation")


@pytest.mark.parametrize(
    "classes", [["car", "train"], ["train"], ["bullet_train", "test_tube"], ["car/red", "freight train/a", "train/b"]]
)
def test_classes_that_sound_like_splits_are_classes(tmp_path, classes):
    read = Read(tmp_path, [f"{folder}/1.png" for folder in classes])
    assert read.column("label") == [folder.partition("/")[0] for folder in classes]
    assert read.dataset.is_ordered_by_label


def test_data_without_splits_has_none_but_the_one_in_its_own_name(tmp_path):
    assert Read(tmp_path, ["test/cat/1.png"], "test", split="test").column("label") == ["cat"]
    assert Read(tmp_path, []).column("label") == ["cat"]
    for at in ("test", "test/cat/1.png"):
        with pytest.raises(BadInput, match="no split 'train', nor any other"):
            Read(tmp_path, [], at, split="train")


@pytest.mark.parametrize("name", ["cats.zip", "cats"])
def test_a_zip_on_the_cluster_is_refused_as_a_zip_whatever_the_split(tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w") as zipped:
        zipped.writestr("test/cat/1.png", "")
    for split in (None, "test"):
        with pytest.raises(BadInput, match=r"a zip archive.*unpack it"):
            Read(tmp_path, [], name, split=split)


def test_the_api_accepts_every_scheme_that_the_workers_read():
    assert all(checked_uri(f"{name}://{'' if name == 'file' else '0' * 64}/a") for name in SCHEMES.keys() - {"", "hf"})
    assert TypeAdapter(DataUri).validate_python("hf://datasets/a/b")


BULKY = {"image": [b"a" * 9000, b"b" * 9000, b"c" * 9000], "label": [2, 0, 1]}
JSON_LINES = '{"text": "a", "more": [1.5, null]}\n\nnot JSON\n{"text": "c"}\n'


def parquet(columns):
    pq.write_table(pa.table(columns), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


def downloaded():
    rows = {"url": list("abcd"), "key": list("0123"), "status": ["success", "failed_to_download", "success", "success"]}
    table = dict.fromkeys(OWN_COLUMNS, (None,) * 4) | rows | {"payload": [b"a" * 9000, None, b"c", b"d"]}
    counts = {"rows": 4, "succeeded": 3, "bytes": 9002}
    index = {"muster_format_version": 1, "format": "parquet", "fingerprint": "", "revision": None, "columns": ["url"]}
    index |= counts | {"shards": [counts | {"name": "00000", "files": []}]}
    return {"dataset.json": json.dumps(index), "00000.parquet": parquet(table)}


THREE_ROWS = {
    ".csv": {"t.csv.gz": gzip.compress(b'Title\ntext,label\n"a\nb",1\n\nc,0,too many\ntext,label\nd,1\n')},
    ".tsv": {"t.tsv": 'text\tlabel\n"a\t1\nb\t0\nc\t1\n'.encode("utf-16")},
    ".json": {"t.json": '[{"text": "a"}, "b", 3]'},
    ".jsonl": {"t.jsonl": JSON_LINES},
    ".ndjson": {"t.ndjson": JSON_LINES},
    ".parquet": {"t.parquet": parquet(BULKY)},
    ".arrow": {"t.arrow": arrow(BULKY)},
    ".arrows": {"t.arrows": arrow(BULKY)},
    ".feather": {"t.feather": arrow(BULKY, pa.ipc.new_file)},
    **{suffix: {f"t{suffix}": "a O\nb O\n\nc O\n\nd O"} for suffix in conll.FORMAT.suffixes},
    "plain text": {"book.txt": "a\n\nb\nc"},
    "shard": {"0.tar": tar(*((f"{key}.png", image) for key, image in enumerate(BULKY["image"])))},
    "class folders": dict.fromkeys(["cat/1.png", "cat/2.png", "dog/3.png"], b"a" * 9000),
    "saved dataset": saved("", part=["a", "b", "c"]),
    "download": downloaded(),
}


@pytest.mark.parametrize("format", sorted({*TABLE_SUFFIXES, *THREE_ROWS}))
def test_access_by_number_equals_reading_in_order(tmp_path, format):
    needed = [Column("columns.input", None, ("tokens",))] * (format in conll.FORMAT.suffixes)
    [source] = Read(tmp_path / "data", THREE_ROWS[format], document="line", needed=needed).sources
    positions = range(len(source.columns))
    in_order, indexed = list(source.records(positions)), source.indexed(positions, tmp_path / "index")
    indexed = pickle.loads(pickle.dumps(indexed))  # as a DataLoader's spawned worker gets it
    assert len(indexed) == len(in_order) == 3
    assert [indexed[number] for number in (2, 0, 1, 1, -1)] == [in_order[number] for number in (2, 0, 1, 1, -1)]
    assert (tmp_path / "index").stat().st_size < 9000  # No image was copied.
    with pytest.raises(IndexError):
        indexed[3]
