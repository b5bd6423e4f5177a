"""Reads the list of what to download."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from muster.wire.download import DownloadParams
from muster.wire.redaction import redact_uri
from muster_workers.data.inputs import Inputs
from muster_workers.data.shards import OWN_COLUMNS
from muster_workers.data.tables import Column, Table, plain_name, unquoted
from muster_workers.data.text import TextFile
from muster_workers.failures import BadInput

_URL = re.compile(r'\s*"?https?://', re.IGNORECASE)
_URL_NAMES = ("url", "urls", "image_url", "uri", "link")
_WITH_MEANING = ("caption", "md5", "sha256")


class Manifest(NamedTuple):
    columns: list[str]
    """`url` comes first."""
    rows: Iterable[list[str]]


def read_manifest(params: DownloadParams, inputs: Inputs) -> Manifest:
    if params.manifest is None:
        return Manifest(["url"], ([url.strip()] for url in params.urls or []))
    return read_manifest_file(TextFile(inputs.file(params.manifest), redact_uri(params.manifest)), params.url_column)


def read_manifest_file(file: TextFile, url_column: str | None) -> Manifest:
    column = Column("url_column", url_column, _URL_NAMES)
    table = Table(file, [column])
    if not table.has_needed_columns and url_column is None:
        if _is_plain_list(file, table):
            return Manifest(["url"], ([url] for url in _listed(file)))
        if any(map(_URL.match, table.columns)):
            raise BadInput(f"{file.name} has several columns and no header row; add one that names `url`")
        with_urls = {i for row in islice(table.rows(), 100) for i, cell in enumerate(row.cells) if _URL.match(cell)}
        if len(with_urls) == 1:
            column = Column("url_column", table.columns[with_urls.pop()], ())
    elif url_column is None and "url" in map(plain_name, table.columns):
        column = Column("url_column", "url", ())
    place = column.find(table.columns, file.name)
    others = [index for index, name in enumerate(table.columns) if index != place and name]
    return Manifest(
        _distinct(table.columns[index] for index in others),
        ([row.cells[place].strip(), *(row.cells[index] for index in others)] for row in table.rows()),
    )


def _listed(file: TextFile) -> Iterator[str]:
    return (unquoted(text) for line in file.lines() if (text := line.strip()) and not text.startswith("#"))


def _is_plain_list(file: TextFile, table: Table) -> bool:
    """Whether each whole line is a URL. One may well hold a comma."""
    lines = list(islice(_listed(file), 100))
    if any("\t" in line for line in lines):
        return False
    if len(table.columns) == 1:  # in a CSV file, a first line that is nothing like a URL is a header
        return file.suffix not in (".csv", ".tsv") or "/" in table.columns[0]
    if file.suffix not in (".txt", "") or not any(map(_URL.match, lines)):
        return False
    return "/" in lines[0] or table.columns[0] not in lines[0]


def _distinct(names: Iterable[str]) -> list[str]:
    """Name the carried columns so that none hides another, or one that the shards have anyway."""
    taken = ["url"]
    for name in names:
        if plain_name(name) in _WITH_MEANING:
            name = plain_name(name)
        while name in taken or (name in OWN_COLUMNS and name not in _WITH_MEANING):
            name = f"manifest_{name}"
        taken.append(name)
    return taken
