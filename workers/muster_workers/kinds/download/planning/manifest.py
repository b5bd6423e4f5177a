"""Reads the list of what to download, a few rows at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from muster.wire.kinds.download import DownloadParams
from muster.wire.redaction import redact_uri
from muster_workers.base.failures import BadInput
from muster_workers.data import shards
from muster_workers.data.cell_refs import CellRef
from muster_workers.data.folders import expanded, files_under, is_data, suffix_of
from muster_workers.data.formats.base import DataFile
from muster_workers.data.formats.delimited import Column, is_url, plain_name
from muster_workers.data.formats.registry import MANIFEST_SUFFIXES, open_table
from muster_workers.data.formats.url_list import as_url_list
from muster_workers.data.inputs import Inputs
from muster_workers.data.json_types import JSON_TEXT, whole_characters
from muster_workers.data.records import Source
from muster_workers.kinds.download.outcomes import FAULT

_URL_NAMES = ("url", "urls", "image_url", "uri", "link")
_CHECKSUMS = ("md5", "sha256")
_SAMPLE_ROWS = 100


@dataclass
class Manifest:
    tables: Iterable[pa.Table]
    """The rows in batches, with the columns of `schema` and then `FAULT`."""
    schema: pa.Schema
    """Its first column is `url`."""
    revision: str | None = None
    warnings: list[str] = field(default_factory=list)


class ManifestFile(NamedTuple):
    source: Source
    positions: dict[str, int]
    """Each column's position in the source, by the name that it gets in the dataset."""

    def manifest(self) -> Manifest:
        source, positions = self
        tables = (table.rename_columns([*positions, FAULT]) for table in source.tables(list(positions.values())))
        schema = pa.schema({name: source.type_of(position) for name, position in positions.items()})
        return Manifest(tables, schema, warnings=list(source.warnings))


def inline_manifest(urls: Sequence[str]) -> Manifest:
    table = pa.table({"url": [url.strip() for url in urls], FAULT: pa.nulls(len(urls), pa.string())})
    return Manifest([table], pa.schema({"url": pa.string()}))


def manifest_files(uri: str, inputs: Inputs, warnings: list[str]) -> list[CellRef]:
    """Return the files that a URI, a folder or a brace pattern stands for, in order."""
    return [file for each in expanded(uri) for file in _files(each, inputs, warnings)]


def _files(uri: str, inputs: Inputs, warnings: list[str]) -> list[CellRef]:
    if (found := files_under(inputs, uri)) is None:
        return [CellRef(uri)]
    files = {name: file for name, file in found.items() if is_data(name)}
    # Spark and Hadoop name their parts without a suffix.
    chosen = [name for name in files if suffix_of(name) in MANIFEST_SUFFIXES] or [
        name for name in files if not suffix_of(name)
    ]
    if not chosen:
        raise BadInput(f"{redact_uri(uri)} holds no list or table ({', '.join(MANIFEST_SUFFIXES)})")
    if others := sorted(files.keys() - set(chosen)):
        warnings.append(f"Left out {len(others):,} other file(s) of {redact_uri(uri)}, such as {others[0]}")
    return [files[name] for name in chosen]


def open_manifest(uri: str, params: DownloadParams, inputs: Inputs) -> ManifestFile:
    column = Column("url_column", params.url_column, _URL_NAMES)
    source = open_table(DataFile(inputs, uri, [column], params.encoding))
    if params.url_column is None and not column.matches(source.columns):
        if urls := as_url_list(source):
            source = urls
        elif guessed := _only_column_of_urls(source):
            column = Column("url_column", guessed, ())
    elif params.url_column is None and "url" in map(plain_name, source.columns):
        column = Column("url_column", "url", ())
    position = column.find(source.columns, source.name)
    if source.type_of(position) == JSON_TEXT and not any(map(is_url, _sample(source, position))):
        raise BadInput(f"In {source.name}, {source.columns[position]!r} is no text; write one object for each URL")
    return ManifestFile(source, _named(source, position, params))


def _only_column_of_urls(source: Source) -> str | None:
    if any(map(is_url, source.columns)):
        raise BadInput(f"{source.name} has several columns and no header row; add one that names `url`")
    records = islice(source.records(range(len(source.columns))), _SAMPLE_ROWS)
    with_urls = {position for record in records for position, cell in enumerate(record.cells) if is_url(cell)}
    return source.columns[with_urls.pop()] if len(with_urls) == 1 else None


def _sample(source: Source, position: int) -> Iterator[object]:
    return (record.cells[0] for record in islice(source.records([position]), _SAMPLE_ROWS))


def _named(source: Source, url_position: int, params: DownloadParams) -> dict[str, int]:
    """Name the carried columns so that none hides another, or one that the shards have anyway."""
    positions = {"url": url_position}
    caption = Column("caption_column", params.caption_column, ())
    if params.caption_column != "caption":
        positions["caption"] = caption.find(source.columns, source.name)
    own = {*shards.own_columns(params), shards.PAYLOAD}
    for position, name in enumerate(map(whole_characters, source.columns)):
        if position != url_position and name:
            if plain_name(name) in (*_CHECKSUMS, "caption"):
                name = plain_name(name)
            while name in positions or (name in own and name not in _CHECKSUMS):
                name = f"manifest_{name}"
            positions[name] = position
    return positions
