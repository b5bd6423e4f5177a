"""The table of file formats, which serves both evaluation data and download manifests."""

from muster.wire.redaction import redact_uri
from muster_workers.data.formats import arrow, coco, conll, delimited, json_rows, parquet, plain_text, squad
from muster_workers.data.formats.base import DataFile
from muster_workers.data.records import Source

TABLE_FORMATS = (
    parquet.FORMAT,
    arrow.FORMAT,
    squad.FORMAT,
    coco.FORMAT,
    json_rows.FORMAT,
    conll.FORMAT,
    delimited.FORMAT,
)
"""The first format that matches a file reads it. Binary formats come first, and CSV last, since any text can be CSV."""

TABLE_SUFFIXES = tuple(suffix for each in TABLE_FORMATS for suffix in each.suffixes)
MANIFEST_SUFFIXES = (
    *(suffix for each in reversed(TABLE_FORMATS) if each.holds_manifests for suffix in each.suffixes),
    plain_text.SUFFIX,
)


def open_table(file: DataFile) -> Source:
    """Return the file's rows. A file that is in no table format is plain text."""
    format = next((each for each in TABLE_FORMATS if each.matches(file)), None)
    source = format.open(file) if format else plain_text.PlainText(file.text, file.document or "line")
    source.name, source.uri = redact_uri(file.uri), file.uri
    return source
