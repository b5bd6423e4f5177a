import csv
import gzip
import io
import json

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from muster.wire.download import DownloadParams
from muster_workers.assignment import Assignment
from muster_workers.data.inputs import Inputs
from muster_workers.data.json_rows import json_rows
from muster_workers.data.tables import Column, Table
from muster_workers.data.text import TextFile
from muster_workers.failures import BadInput
from muster_workers.kinds.download.manifest import read_manifest
from muster_workers.meter import Meter

NEEDED = [Column("columns.input", None, ("text",)), Column("columns.label", None, ("label",))]
ROWS = [["café, noir", "1"], ["a; b", "0"]]
CLEAN = 'text,label\n"café, noir",1\na; b,0\n'


def text_file(folder, content, name="data.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return TextFile(folder / name, name)


def read(folder, content):
    table = Table(text_file(folder, content), NEEDED)
    places = [column.find(table.columns, "data.csv") for column in NEEDED]
    rows = list(table.rows())
    if fault := next((row.fault for row in rows if row.fault), None):
        raise BadInput(fault)
    return [[row.cells[place] for place in places] for row in rows]


def manifest_rows(folder, content, name="data.csv", **params):
    (folder / name).write_text(content)
    inputs = Inputs(Assignment("job", 1, "download", {}, "", "", None), None, Meter(), None)
    manifest = read_manifest(str(folder / name), DownloadParams(urls=["unused"], **params), inputs)
    return [row for table in manifest.tables for row in table.select(manifest.columns).to_pylist()]


SAVED_AS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-le"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": 'text;label\ncafé, noir;1\n"a; b";0',
    "excel's hint": 'sep=;\ntext;label\ncafé, noir;1\n"a; b";0',
    "tabs": "text\tlabel\ncafé, noir\t1\na; b\t0\n",
    "quoted tabs": '"text"\t"label"\n"café, noir"\t"1"\n"a; b"\t"0"\n',
    "header case": CLEAN.replace("text,label", "Text ,LABEL"),
    "padded": '"label", "text"\n1, "café, noir"\n0, "a; b"\n',
    "title rows": "Reviews, exported on Monday\n\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "joined files": 'text,label\n"café, noir",1\n\ufefftext,label\na; b,0\n',
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, way):
    assert read(tmp_path, SAVED_AS[way]) == ROWS


def test_stray_quotes_in_tsv_neither_join_rows_nor_vanish(tmp_path):
    texts = ['"it opens here', "plain", 'and closes here"', '"whole"']
    content = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts).replace("plain\t1", "plain\t1\t")
    assert [text for text, _ in read(tmp_path, content)] == texts


@given(
    st.lists(st.tuples(st.text('ab é,;|\t"\n', min_size=1).filter(str.strip), st.sampled_from("01")), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_whatever_a_csv_writer_saves_comes_back(tmp_path, rows, separator, quoting, encoding):
    # Such a cell is byte for byte two rows with stray quotes, which is how it is read.
    assume(not (separator == "\t" and any("\t" in text and "\n" in text for text, _ in rows)))
    saved = io.StringIO()
    csv.writer(saved, delimiter=separator, quoting=quoting).writerows([("text", "label"), *rows])
    assert read(tmp_path, saved.getvalue().encode(encoding)) == [list(row) for row in rows]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("text,label\nfine,1\none, two,0\n", "Line 3 of data.csv has 3 cells"),
        ('text,label\nfine,1\n"never closed,0\nlost,1\n', "line 3 of data.csv has a stray quote"),
        ('text\tlabel\n"open\t1\nclose"\t0\nshort\n', "line 2 of data.csv has a stray quote"),
        (b"text,label\n\xf4\xe8\xeb\xfc\xec,1\n", "Line 2 of data.csv is not valid UTF-8"),
        (",review,label\n0,fine,1\n1,bad,0\n", "Its columns are '', 'review', 'label'"),
        ("text,stars\nfine,1\n", "no column 'label'. Its columns are 'text', 'stars'"),
        ("text,label,Label\nfine,1,0\n", "several columns"),
        (CLEAN.encode() + b"caf\xe9,1\n", "Line 4 of data.csv is not valid UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-10], "Cannot read data.csv"),
        (b"PK\x03\x04....", "Excel workbook"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "not a text file"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, content, words):
    with pytest.raises(BadInput, match=words):
        read(tmp_path, content)


A, B = "http://a.test/w_1,h_2/a.png", "https://b.test/b;v=1"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("urls.txt", f"{A}\r\n\r\n# a comment\r\n  {B} ", [{"url": A}, {"url": B}]),
        ("urls.txt", f"not a url\n{A}\n", [{"url": "not a url"}, {"url": A}]),
        ("urls.txt", f"url\n{A}\n{B}\n", [{"url": A}, {"url": B}]),
        ("urls.csv", f'URL\n"{A}"\n{B}\n', [{"url": A}, {"url": B}]),
        ("urls.csv", f'"{A}"\n"{B}"\n', [{"url": A}, {"url": B}]),
        ("urls.csv", f"photo\n{B}\n", [{"url": B}]),
        ("urls.csv", f"id,photo\n007,{B}\n", [{"url": B, "id": "007"}]),
        ("urls.csv", f",src\n0,{B}\n", [{"url": B}]),
        ("urls.csv", f"a.test/0.jpg\n{B}\n", [{"url": "a.test/0.jpg"}, {"url": B}]),
        ("urls.txt", f"src,caption\n{B},hi\n", [{"url": B, "caption": "hi"}]),
        ("urls.txt", f"My list\n{A}\n{A}\n", [{"url": "My list"}, {"url": A}, {"url": A}]),
        ("urls.txt", f"{B}\nurl\n{B}?f=id,url\n", [{"url": B}, {"url": "url"}, {"url": f"{B}?f=id,url"}]),
        ("urls.txt", f"{B}\n{B}\tx\n{B}\n", [{"url": B}, {"url": f"{B}\tx"}, {"url": B}]),
        ("urls.csv", f"src,kind\n{B},link\n", [{"url": B, "kind": "link"}]),
        ("urls.csv", f"link,url\nx,{B}\n", [{"url": B, "link": "x"}]),
        ("urls.tsv", f"Caption\turl\tkey\nhi\t{A}\tk\n", [{"url": A, "caption": "hi", "manifest_key": "k"}]),
    ],
)
def test_manifests(tmp_path, name, content, expected):
    assert manifest_rows(tmp_path, content, name) == expected


@pytest.mark.parametrize(
    ("content", "column", "words"),
    [(f"{B},cat\n{B},dog\n", None, "no header row"), (f"image_url,label\n{B},cat\n", "imageurl", "'image_url'?")],
)
def test_a_manifest_without_its_url_column_is_refused(tmp_path, content, column, words):
    with pytest.raises(BadInput, match=words):
        manifest_rows(tmp_path, content, url_column=column)


JSON = st.recursive(
    st.none() | st.integers() | st.text('a"]\\,'), lambda inner: st.lists(inner, max_size=2), max_leaves=4
)


@given(
    st.lists(st.dictionaries(st.text("ab", max_size=1), JSON), max_size=5),
    st.sampled_from([None, 1]),
    st.integers(1, 9),
)
def test_a_json_array_reads_the_same_wherever_its_pieces_end(tmp_path, rows, indent, step):
    file = text_file(tmp_path, text := " " + json.dumps(rows, indent=indent) + "\n", "data.json")
    file.pieces = lambda: (text[start : start + step] for start in range(0, len(text), step))
    assert [row.fields for row in json_rows(file)] == rows


@pytest.mark.parametrize("text", ['[{"a": 1}', '[{"a": 1},]', '[{"a": 1} {"a": 2}]', '[{"a": 1}] []', '{\n"a": 1}'])
def test_json_that_is_cut_or_malformed_is_refused(tmp_path, text):
    with pytest.raises(BadInput, match="is not JSON"):
        list(json_rows(text_file(tmp_path, text, "data.json")))
