"""Rows with named columns, whatever file they come from."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import pyarrow as pa

from muster.wire import limits
from muster.wire.redaction import redact_uri
from muster_workers.data.inputs import Inputs, file_name
from muster_workers.data.parquet import open_parquet
from muster_workers.data.places import Place
from muster_workers.data.tables import Column, Table
from muster_workers.data.text import TextFile
from muster_workers.failures import BadInput, blame

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")


class Record(NamedTuple):
    name: str
    """By which a person finds it, such as its line."""
    cells: list[Any]
    """JSON's kinds of value, or a `Place`."""


class Source(ABC):
    name: str
    columns: list[str]
    uri: str = ""
    """What relative paths in its cells start from."""
    file_column: str | None = None
    """The column of each sample's own file, where the format has one."""
    unit = "row"
    """What one of its records is."""
    warnings: Sequence[str] = ()
    missing = 0
    """Rows that the download which made it failed to get. Counts up as `records` goes."""

    @abstractmethod
    def records(self, places: Sequence[int]) -> Iterator[Record]:
        """With the cells of the columns at these places."""

    def class_names(self, column: str) -> list[str] | None:
        """What the numbers in this column stand for, if the file says."""
        return None


def suffix_of(uri: str) -> str:
    return PurePosixPath(file_name(uri).lower().removesuffix(".gz")).suffix


def open_table(inputs: Inputs, uri: str, needed: Sequence[Column], *, plain_text: bool = False) -> Source:
    """Goes by the content. With `plain_text`, a file that is not named like a table is a text on each line."""
    if file_name(uri).lower().endswith(".parquet"):  # which then need not be fetched whole
        return _Parquet(inputs, uri)
    with inputs.file(uri).open("rb") as raw:
        if raw.read(4) == b"PAR1":
            return _Parquet(inputs, uri)
    file = TextFile(inputs.file(uri), redact_uri(uri))
    first = next((line.strip() for line in file.lines() if line.strip()), "")
    source: Source
    if file.suffix in (".json", ".jsonl", ".ndjson") or _is_json_object(first):
        source = _Json(file, is_array=first.startswith("["))
    elif plain_text and file.suffix not in TABLE_SUFFIXES:
        source = _Lines(file)
    else:
        source = _Separated(file, needed)
    source.name, source.uri = file.name, uri
    return source


class _Separated(Source):
    def __init__(self, file: TextFile, needed: Sequence[Column]) -> None:
        self._table = Table(file, needed)
        self.columns = self._table.columns
        if self._table.skips_rows and not self._table.has_needed_columns:
            self.warnings = [
                f"The first lines of {file.name} were taken for a title, and {self.columns[:10]} for its header"
            ]

    def records(self, places: Sequence[int]) -> Iterator[Record]:
        return (Record(f"line {line}", [cells[place] for place in places]) for line, cells in self._table.rows())


class _Lines(Source):
    unit = "line"

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self.columns = ["text"]

    def records(self, places: Sequence[int]) -> Iterator[Record]:
        numbered = enumerate(self._file.lines(), 1)
        return (Record(f"line {number}", [line[:-1]]) for number, line in numbered if line.strip())


class _Json(Source):
    def __init__(self, file: TextFile, *, is_array: bool) -> None:
        self._file = file
        self._is_array = is_array
        self.columns = list({key: None for _, row in self._rows() for key in row})
        if not self.columns:
            raise BadInput(f"{file.name} is empty")

    def records(self, places: Sequence[int]) -> Iterator[Record]:
        keys = [self.columns[place] for place in places]
        return (Record(name, list(map(row.get, keys))) for name, row in self._rows())

    def _rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, row in self._items() if self._is_array else self._lines():
            if not isinstance(row, dict):
                raise BadInput(f"{name.capitalize()} of {self._file.name} is not a JSON object")
            yield name, row

    def _lines(self) -> Iterator[tuple[str, Any]]:
        for number, line in enumerate(self._file.lines(), 1):
            try:
                if line.strip():
                    yield f"line {number}", json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "it is nested too deep")
                raise BadInput(
                    f"Line {number} of {self._file.name} is not JSON ({cause}); write one object a line, or one array"
                ) from None

    def _items(self) -> Iterator[tuple[str, Any]]:
        text = bytearray()
        for line in self._file.lines():
            text += line.encode()
            if len(text) > limits.SAMPLE_BYTES:
                raise BadInput(
                    f"{self._file.name} is a JSON array of over {limits.SAMPLE_BYTES >> 20} MiB; use JSON Lines"
                )
        with blame(BadInput, f"{self._file.name} is not JSON"):
            items = json.loads(text, strict=False)
        return ((f"item {number}", item) for number, item in enumerate(items, 1))


class _Parquet(Source):
    """A column that JSON cannot carry, as one of images, is left in the file until a rank needs it."""

    def __init__(self, inputs: Inputs, uri: str) -> None:
        self._inputs = inputs
        self.name, self.uri = redact_uri(uri), uri
        with inputs.open(uri) as file:
            self._schema = open_parquet(file, self.name).schema_arrow
        self.columns = self._schema.names

    def records(self, places: Sequence[int]) -> Iterator[Record]:
        wanted, version = [self.columns[place] for place in places], self._inputs.version(self.uri)
        plain = [name for name in dict.fromkeys(wanted) if _is_plain(self._schema.field(name).type)]
        with self._inputs.open(self.uri) as file, blame(BadInput, f"Cannot read {self.name} as Parquet"):
            parquet = open_parquet(file, self.name)
            batches = parquet.iter_batches(1024, columns=plain, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist()) if plain else repeat({})
            for number, row in zip(range(parquet.metadata.num_rows), rows, strict=False):
                cells = [
                    row[name] if name in row else Place(self.uri, version, row=number, column=name) for name in wanted
                ]
                yield Record(f"row {number + 1}", cells)

    def class_names(self, column: str) -> list[str] | None:
        with suppress(KeyError, TypeError, ValueError):
            return list(
                map(str, json.loads(self._schema.metadata[b"huggingface"])["info"]["features"][column]["names"])
            )
        return None


def _is_plain(kind: pa.DataType) -> bool:
    types = pa.types
    if types.is_dictionary(kind) or types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return _is_plain(kind.value_type)
    if types.is_struct(kind):
        return all(_is_plain(field.type) for field in kind)
    texts = (types.is_string, types.is_large_string, types.is_string_view)
    return any(test(kind) for test in (*texts, types.is_integer, types.is_floating, types.is_boolean, types.is_null))


def _is_json_object(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(line), dict)
    return False
