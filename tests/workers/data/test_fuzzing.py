"""Our own parsers on scrambled input. Each must give rows or a clear refusal, and never crash."""

from contextlib import ExitStack, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muster.wire import uris
from muster.wire.redaction import redact_uri
from muster.wire.templates import Place, parse_template
from muster_workers.base.failures import BadInput
from muster_workers.data.formats.base import DataFile
from muster_workers.data.formats.delimited import Column
from muster_workers.data.formats.registry import open_table
from tests.support.inputs import job_inputs

SEPARATORS = [",", ";", "\t", "|", " ", "\n", "\n", "\r\n", "\r", "\n\n", '"', '""', "'", "\\", "\ufeff", "\0", "\xa0"]
PIECES = {
    "csv": ["text", "label", "sep=", "#", "1", "é", "http://a.test/b"],
    "tsv": ["text", "label", "1", "é"],
    "jsonl": ["{", "}", "[", "]", '"text"', ":", "null", "1e999", '"\\ud800"', '{"text": "a"}', '{"text": [1]}'],
    "json": ["{", "}", "[", "]", '"text"', ":", "NaN", '{"text": "a"}', '"data"', '"images"', '"paragraphs"'],
    "conll": ["-DOCSTART-", "# text = a", "#", "1", "1-2", "B-PER", "I-PER", "O", "word", "_"],
    "txt": ["B-PER", "O", "word", "1"],
}


def scrambled(pieces):
    return st.lists(st.sampled_from(pieces), max_size=30).map("".join)


@pytest.mark.parametrize("suffix", PIECES)
@settings(max_examples=200)
@given(data=st.data())
def test_a_table_gives_whole_rows_or_is_refused(tmp_path, suffix, data):
    (path := tmp_path / f"data.{suffix}").write_bytes(data.draw(scrambled(PIECES[suffix] * 3 + SEPARATORS)).encode())
    needed = [Column("columns.input", None, ("tokens" if suffix in ("conll", "txt") else "text",))]
    with ExitStack() as cleanup, suppress(BadInput):
        inputs = job_inputs(cleanup)
        source = open_table(DataFile(inputs, str(path), needed))
        records = list(source.records(range(len(source.columns))))
        assert all(record.fault or len(record.cells) == len(source.columns) for record in records)


@settings(max_examples=500)
@given(scrambled(["{", "}", "{{", "}}", "[", "]", "7", "-1", "²", "a", " ", ".", "!r", ":", "\n", "{a}", "{a[0]}"]))
def test_a_templates_pieces_spell_it_again_or_it_is_refused(template):
    def spelt(piece):
        if isinstance(piece, Place):
            return f"{{{piece.column}{'' if piece.item is None else [piece.item]}}}"
        return piece.replace("{", "{{").replace("}", "}}")

    with suppress(ValueError):
        assert "".join(map(spelt, parse_template(template))) == template


STARTS = ["", "/", "http://", "HTTPS://", "s3://", "file://", "job://", "hf://datasets/", f"upload://{'a' * 64}/"]
URI_PIECES = [
    "/",
    "..",
    ".",
    "a",
    "@",
    ":",
    "[",
    "]",
    "::1",
    "%",
    "%2F",
    "%00",
    "?",
    "#",
    "=",
    "&",
    " ",
    "é",
    "\n",
    "\\",
]


@settings(max_examples=1000)
@given(st.sampled_from(STARTS), scrambled(URI_PIECES))
def test_any_uri_can_be_shown_and_one_that_is_accepted_can_be_taken_apart(start, rest):
    uri = start + rest
    shown = redact_uri(uri)
    if dataset := uris.hub_reference(uri):
        assert uris.hub_reference(dataset.uri) == dataset
    try:
        uris.checked_uri(uri)
    except ValueError:
        return
    assert redact_uri(shown) == shown
    if (path := uris.local_path(uri)) is not None:
        assert path.is_absolute()
        assert "\0" not in str(path)
