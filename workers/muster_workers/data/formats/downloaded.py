"""Reads a dataset that `download` made: a job's own, or a copy in a folder."""

import hashlib
import json
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from muster.wire import limits
from muster.wire.redaction import redact_uri
from muster.wire.uris import job_reference, local_path
from muster_workers.base.failures import UNREADABLE, BadInput, blame
from muster_workers.data import shards
from muster_workers.data.cell_refs import CellRef
from muster_workers.data.formats.base import Location, Part, ReadOptions
from muster_workers.data.inputs import Inputs
from muster_workers.data.json_types import json_of, rows_in
from muster_workers.data.parquet import check_format, from_parquet, open_parquet
from muster_workers.data.records import Record, Source
from muster_workers.data.splits import chosen_split


def find(location: Location) -> Part | None:
    uri = location.uri
    if (reference := job_reference(uri)) and not reference[1]:
        if not (download := _download(location, f"job://{reference[0]}", location.inputs.artifacts_of(reference[0]))):
            raise BadInput(f"Job {reference[0]} made no dataset; to use one of its artifacts, write job://ID/NAME")
        return download
    return _download(location, str(local_path(uri) or uri).rstrip("/"), location.files or ())


def _download(location: Location, root: str, names: Container[str]) -> Part | None:
    if shards.INDEX not in names or not (index := read_index(location.inputs, root)):
        return None
    chosen_split((), location.split, root)
    return _Download(Downloaded(location.inputs, root, index), lost=index.rows - index.succeeded - index.filtered)


class _Download(Part):
    def __init__(self, source: Source, lost: int) -> None:
        self._source = source
        self.lost = lost

    def sources(self, options: ReadOptions) -> Iterable[Source]:
        return [self._source]


def read_index(inputs: Inputs, root: str) -> shards.DatasetIndex | None:
    """Return the `dataset.json` under `root`, or None if it is another program's."""
    uri, text = f"{root}/{shards.INDEX}", bytearray()
    for chunk in inputs.stream(uri):
        text += chunk
        if len(text) > limits.SAMPLE_BYTES or b'"muster_format_version"' not in text[:100]:
            return None
    with blame(BadInput, f"{redact_uri(uri)} {UNREADABLE}"):
        return shards.DatasetIndex.model_validate_json(text) if text else None


def shard_entries(inputs: Inputs, root: str, index: shards.DatasetIndex) -> Iterator[shards.ShardEntry]:
    yield from index.shards
    for part in index.parts:
        text = b"".join(inputs.stream(uri := f"{root}/{part.name}"))
        if hashlib.sha256(text).hexdigest() != part.sha256:
            raise BadInput(f"{redact_uri(uri)} is not the file that {shards.INDEX} lists")
        yield from shards.IndexPart.model_validate_json(text).shards


def read_columns(inputs: Inputs, uri: str, columns: list[str]) -> pa.Table:
    """Return those of the columns that a shard's table has, without reading the files that it may hold."""
    with inputs.open(uri) as file, blame(BadInput, f"Cannot read {redact_uri(uri)}"):
        return check_format(open_parquet(file, redact_uri(uri))).read(columns, use_threads=False)


class Downloaded(Source):
    row_is = "sample"

    def __init__(self, inputs: Inputs, root: str, index: shards.DatasetIndex) -> None:
        self._inputs = inputs
        self._root = root
        self._index = index
        self.file_column = "file" if "file" not in index.columns else "downloaded_file"
        self.name, self.columns = f"The dataset at {redact_uri(root)}", [self.file_column, *index.columns]
        self.missing = index.rows - sum(shard.rows for shard in self.entries())

    def entries(self) -> Iterator[shards.ShardEntry]:
        return shard_entries(self._inputs, self._root, self._index)

    def table_of(self, shard: shards.ShardEntry) -> str:
        return f"{self._root}/{shard.name}.parquet"

    def records(self, positions: Sequence[int]) -> Iterator[Record]:
        for shard in self.entries():
            for number, row in enumerate(self._rows(self.table_of(shard))):
                if row["status"] != shards.SUCCESS:
                    self.missing += row["status"] != shards.FILTERED
                    continue
                file = self._file_ref(shard.name, number, row)
                yield Record(
                    row["key"], [_plain(row[self.columns[position]]) if position else file for position in positions]
                )

    def _rows(self, uri: str) -> list[dict[str, Any]]:
        columns = [*self._index.columns, *shards.OWN_COLUMNS]
        with blame(BadInput, f"Cannot read {redact_uri(uri)}"):
            if self._index.format != "parquet":
                return rows_in(from_parquet(b"".join(self._inputs.stream(uri)), columns))
            return rows_in(read_columns(self._inputs, uri, columns))

    def _file_ref(self, shard: str, number: int, row: dict[str, Any]) -> CellRef:
        match self._index.format:
            case "webdataset":
                return CellRef(f"{self._root}/{shard}.tar", "", row["payload_bytes"], row["payload_offset"])
            case "parquet":
                return CellRef(f"{self._root}/{shard}.parquet", row=number, column=shards.PAYLOAD)
        return CellRef(f"{self._root}/{row['payload_name']}", "", row["payload_bytes"])


def _plain(cell: Any) -> Any:
    """Return the cell as `KEY.json` has it, which changes a manifest's dates, decimals and bytes."""
    return cell if cell is None or isinstance(cell, str | int | float) else json.loads(json_of(cell))
