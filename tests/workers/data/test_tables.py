import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.wire.kinds.download import DownloadParams
from muster_workers.base.failures import BadInput
from muster_workers.data.formats.delimited import Column, Table
from muster_workers.data.formats.json_rows import json_rows
from muster_workers.data.text import TextFile
from muster_workers.kinds.download.planning.columns import common_schema, conformed
from muster_workers.kinds.download.planning.manifest import open_manifest
from tests.support.inputs import job_inputs

NEEDED = [Column("columns.input", None, ("text",)), Column("columns.label", None, ("label",))]
ROWS = [["café, noir", "1"], ["a; b", "0"]]
CLEAN = 'text,label\n"café, noir",1\na; b,0\n'


def text_file(folder, content, name="data.csv", encoding=None):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return TextFile(folder / name, name, encoding)


def read(folder, content, encoding=None, name="data.csv", needed=NEEDED):
    table = Table(text_file(folder, content, name, encoding), needed)
    positions = [column.find(table.columns, name) for column in needed]
    rows = list(table.rows())
    if fault := next((row.fault for row in rows if row.fault), None):
        raise BadInput(fault)
    return [[row.cells[position] for position in positions] for row in rows]


def manifest_rows(folder, content, name="data.csv", **params):
    (folder / name).write_text(content)
    inputs = job_inputs()
    manifest = open_manifest(str(folder / name), DownloadParams(urls=["unused"], **params), inputs).manifest()
    schema = common_schema([manifest.schema])
    return [row for table in manifest.tables for row in conformed(table, schema, name).select(schema.names).to_pylist()]


SAVED_AS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "cr cr lf": CLEAN.replace("\n", "\r\r\n"),
    "ctrl-z": CLEAN + "\x1a",
    "semicolons": 'text;label\ncafé, noir;1\n"a; b";0',
    "excel's hint": 'sep=;\ntext;label\ncafé, noir;1\n"a; b";0',
    "tabs": "text\tlabel\ncafé, noir\t1\na; b\t0\n",
    "quoted tabs": '"text"\t"label"\n"café, noir"\t"1"\n"a; b"\t"0"\n',
    "header case": CLEAN.replace("text,label", "Text ,LABEL"),
    "padded": '"label", "text"\n1, "café, noir"\n0, "a; b"\n',
    "title rows": "Reviews, exported on Monday\n\n" + CLEAN,
    "pasted from Markdown": f"```csv\n{CLEAN}```\n",
    "blank rows": CLEAN.replace("\n", "\n\n,\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "joined files": 'text,label\n"café, noir",1\n\ufefftext,label\na; b,0\n',
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, way):
    assert read(tmp_path, SAVED_AS[way]) == ROWS


CZECH = "Příliš dobrý večer"


@pytest.mark.parametrize(
    ("text", "saved_in", "named", "words"),
    [
        (CZECH, "cp1250", "cp1250", "Line 2 of data.csv is not valid UTF-8"),
        ("café", "cp1252", "Windows-1252", "Line 2 of data.csv is not valid UTF-8"),
        ("日本語", "shift_jis", "sjis", "Line 2 of data.csv is not valid UTF-8"),
        ("café", "cp850", "cp850", "Line 2 of data.csv is not valid UTF-8"),  # No browser knows this one.
        ("plain", "utf-16-le", "utf-16-le", "Line 1 of data.csv holds a NUL"),
        ("plain", "utf-16-be", "utf_16_be", "Line 1 of data.csv holds a NUL"),
        (CZECH, "utf-32", "utf-32", "Line 1 of data.csv holds a NUL"),
        ("plain", "utf-32-be", "utf-32-be", "Line 1 of data.csv holds a NUL"),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, text, saved_in, named, words):
    content = f"text,label\n{text},1\n".encode(saved_in)
    with pytest.raises(BadInput, match=f"{words}.*`encoding`"):
        read(tmp_path, content)
    assert read(tmp_path, content, named) == [[text, "1"]]


def test_a_byte_order_mark_counts_for_more_than_the_named_encoding(tmp_path):
    assert (
        read(tmp_path, CLEAN.encode("utf-8-sig"), "cp1250") == read(tmp_path, CLEAN.encode("utf-16"), "ascii") == ROWS
    )
    with pytest.raises(BadInput, match="such as utf-16-le"):
        read(tmp_path, CLEAN.encode("utf-16-be"), "utf-16")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("bad", "words"), [(b"\xe9", "is not valid UTF-8"), (b"\0", "holds a NUL")])
def test_a_bad_byte_far_down_is_found_by_its_line(tmp_path, end, bad, words):
    content = f"text,label{end}" + f"{'é' * 500},1{end}" * 3000
    with pytest.raises(BadInput, match=f"Line 3002 of data.csv {words}"):
        read(tmp_path, content.encode() + b"caf" + bad + b",1")


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("row", ["1,{}", '1,"{}"', "1\t{}"])
def test_only_the_files_own_line_ends_end_a_row(tmp_path, end, row):
    text = "a\rb\r\rc\x0bd\x0ce\x1cf\x85g\u2028h\u2029i"
    assert read(tmp_path, f"label{row[1]}text{end}{row.format(text)}{end}") == [[text, "1"]]


def test_crlf_in_a_cell_stays_unless_it_is_the_files_line_end(tmp_path):
    content = 'text,label\n"a\r\nb",1\nc,0\r\n'
    assert read(tmp_path, content) == [["a\r\nb", "1"], ["c", "0"]]
    assert read(tmp_path, content.replace("label", "label\r")) == [["a\nb", "1"], ["c", "0"]]


def test_a_file_whose_lines_end_in_cr_may_have_line_feeds_in_its_cells(tmp_path):
    assert read(tmp_path, 'text,label\r"a\nb\nc\nd",1\re,0') == [["a\nb\nc\nd", "1"], ["e", "0"]]


def test_stray_quotes_in_tsv_neither_join_rows_nor_vanish(tmp_path):
    texts = ['"it opens here', "plain", 'and closes here"', '"whole"', 'he said "no" twice']
    content = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts).replace("plain\t1", "plain\t1\t")
    assert [text for text, _ in read(tmp_path, content)] == texts


@pytest.mark.parametrize("proof", ['a "word"', "a\ttab", "two\nlines"])
def test_a_tsv_cell_with_a_tab_and_a_line_break_is_one_row_if_the_file_escapes_and_else_ambiguous(tmp_path, proof):
    content = 'text\tlabel\n"a\tb\nc"\t1\n'
    with pytest.raises(BadInput, match=r"line 2 of data\.csv is ambiguous"):
        read(tmp_path, content)
    csv.writer(more := io.StringIO(), delimiter="\t").writerow([proof, 0])
    assert read(tmp_path, content + more.getvalue()) == [["a\tb\nc", "1"], [proof, "0"]]


def test_a_tsv_of_one_column_does_not_split_a_quoted_cell(tmp_path):
    options = {"name": "data.tsv", "needed": NEEDED[:1]}
    with pytest.raises(BadInput, match="ambiguous"):
        read(tmp_path, 'text\n"a\nb"\n', **options)
    assert read(tmp_path, 'text\n"a\nb"\n"c ""d"""\ne\tf\n', **options) == [["a\nb"], ['c "d"'], ["e\tf"]]


@given(
    st.lists(st.tuples(st.text('ab é,;|\t"\n\u2028', min_size=1).filter(str.strip), st.sampled_from("01")), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_whatever_a_csv_writer_saves_comes_back(tmp_path, rows, separator, quoting, encoding):
    saved = io.StringIO()
    csv.writer(saved, delimiter=separator, quoting=quoting).writerows([("text", "label"), *rows])
    try:
        assert read(tmp_path, saved.getvalue().encode(encoding)) == [list(row) for row in rows]
    except BadInput as error:
        # Such a cell may be byte for byte two rows with stray quotes.
        may_be_rows = any("\t" in text and "\n" in text for text, _ in rows)
        if not (may_be_rows and (separator, quoting) == ("\t", csv.QUOTE_MINIMAL) and "ambiguous" in str(error)):
            raise


@pytest.mark.parametrize(
    ("content", "rows", "words"),
    [
        ("text,label\na,1\n", 1, None),
        ("sep=,\n\ntext,label\na,1\n", 1, None),
        ("Reviews\ntext,label\na,1\n", 1, "Left out 1 line(s) of data.csv as a title, such as 'Reviews'"),
        (
            "text,label\na,1\ntext,label\nb,0\n",
            2,
            "Left out 1 row(s) of data.csv that repeat its header, such as line 3",
        ),
        ("text\nword\ntext\n", 2, "Kept 1 row(s)"),
        ("body,kind\nfirst,document\nsecond,note\n", 2, None),  # `document` is a usual name, and here a cell.
    ],
)
def test_no_line_is_left_out_without_a_word(tmp_path, content, rows, words):
    table = Table(text_file(tmp_path, content), [Column("columns.input", None, ("text", "document"))])
    assert len(list(table.rows())) == rows
    assert [words in warning for warning in table.warnings()] == ([True] if words else [])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("text,label\nfine,1\none, two,0\n", "Line 3 of data.csv has 3 cells"),
        ('text,label\nfine,1\n"never closed,0\nlost,1\n', "line 3 of data.csv has a stray quote"),
        ('text\tlabel\n"open\t1\nclose"\t0\nshort\n', "line 2 of data.csv is ambiguous"),
        ("text,label\nfine,1\na\0b,0\n", "Line 3 of data.csv holds a NUL"),
        ("text,label\nfine,1\ra,0\r", "Line 2 of data.csv has 3 cells.*a lone CR"),
        (b"text,label\n\xf4\xe8\xeb\xfc\xec,1\n", "Line 2 of data.csv is not valid UTF-8"),
        (",review,label\n0,fine,1\n1,bad,0\n", "Its columns are '', 'review', 'label'"),
        ("text,stars\nfine,1\n", "no column 'label'. Its columns are 'text', 'stars'"),
        ("text,label,Label\nfine,1,0\n", "several columns"),
        (CLEAN.encode() + b"caf\xe9,1\n", "Line 4 of data.csv is not valid UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-10], "Cannot read data.csv"),
        (b"PK\x03\x04....", "Excel workbook"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "Line 1 of data.csv is not valid UTF-8"),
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
        ("urls.csv", f"url\n{B}\nurl\n{B}\n", [{"url": B}, {"url": B}]),
        ("urls.tsv", f'url\tn\n{A}\t"a\n{B}\tb"\n', [{"url": A, "n": '"a'}, {"url": B, "n": 'b"'}]),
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


BEYOND_THE_STANDARD = [
    *("NaN", "-Infinity", "1e400", "-0.0", "1E2", "0.1", "9" * 30, "9" * 300, "1e" + "9" * 30),
    *('"NaN"', '"a\ttab\n"', r'"\ud83d\u0041 \ude00"', r'"\u0000NaN"', "[" * 500 + "]" * 500),
]


@pytest.mark.parametrize("step", [1, 10_000])
def test_a_json_array_has_the_values_that_pythons_json_gives(tmp_path, step):
    text = "[" + ", ".join(f'{{"a": {value}}}' for value in BEYOND_THE_STANDARD) + "]"
    file = text_file(tmp_path, (text + "\x1a").encode("utf-16"), "data.json")
    whole = "".join(file.pieces())
    file.pieces = lambda: (whole[start : start + step] for start in range(0, len(whole), step))
    assert repr([row.fields for row in json_rows(file)]) == repr(json.loads(text, strict=False))


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("{} {}]", "at item 2 .Expecting ',' or ']' after it"),
        ("{NaN: 1}]", "at item 2 .Expecting property name"),
        ("9" * 5000 + "]", "at item 2 .Exceeds the limit"),
        ("[" * 100_000, "at item 2 .it is nested too deep"),
        ('"' + "x" * 2**21 + '"]', "Item 2 of .* has over 1,000 characters"),
        ('{}] "more', "more follows its array"),
    ],
    ids=range(6),
)
def test_a_json_array_is_refused_by_the_item_at_fault(tmp_path, monkeypatch, rest, words):
    monkeypatch.setattr("muster_workers.data.formats.json_array.LONGEST_CELL", 1000 if '"x' in rest else 2**24)
    with pytest.raises(BadInput, match=words):
        list(json_rows(text_file(tmp_path, "[{}, " + rest, "data.json")))


@pytest.mark.parametrize("text", ['[{"a": 1}', '[{"a": 1},]', '[{"a": 1} {"a": 2}]', '[{"a": 1}] []', '{\n"a": 1}'])
def test_json_that_is_cut_or_malformed_is_refused(tmp_path, text):
    with pytest.raises(BadInput, match="is not JSON"):
        list(json_rows(text_file(tmp_path, text, "data.json")))
