"""What Parquet and Arrow sources share. A column that JSON cannot carry stays in the file until it is needed."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from muster.wire.redaction import redact_uri
from muster_workers.base.failures import BadInput, blame
from muster_workers.data.cell_refs import CellRef
from muster_workers.data.inputs import Inputs
from muster_workers.data.records import Record, Source, unnamed


class ColumnarSource(Source):
    def __init__(self, inputs: Inputs, uri: str, schema: pa.Schema, features: Mapping[str, Any] | None = None) -> None:
        self._inputs = inputs
        self._schema = schema
        self._features = features
        self.name, self.uri, self.columns = redact_uri(uri), uri, schema.names

    @abstractmethod
    def _batches(self, columns: list[str] | None, paths_of: Sequence[str] = ()) -> Iterator[pa.RecordBatch]:
        """Yield all rows, with these columns or else with all. Those in `paths_of` give only their field `path`."""

    def records(self, positions: Sequence[int]) -> Iterator[Record]:
        wanted, version = [self.columns[position] for position in positions], self._inputs.version(self.uri)
        plain = [name for name in dict.fromkeys(wanted) if is_plain(self._schema.field(name).type)]
        with blame(BadInput, f"Cannot read {self.name}"):
            rows = (row for batch in self._batches(plain) for row in batch.to_pylist())
            for number, row in enumerate(rows):
                cells = [
                    row[name] if name in row else CellRef(self.uri, version, row=number, column=name) for name in wanted
                ]
                yield Record(f"row {number + 1}", cells)

    def small_cells(self, positions: Sequence[int]) -> Iterator[list[Any]]:
        fields = [self._schema.field(position) for position in positions]
        plain = [field.name for field in fields if is_plain(field.type)]
        files = [field.name for field in fields if field.name not in plain and _has_path(field.type)]
        with blame(BadInput, f"Cannot read {self.name}"):
            for batch in self._batches(list(dict.fromkeys(plain)), paths_of=files):
                yield from ([row.get(field.name) for field in fields] for row in batch.to_pylist())

    def type_of(self, position: int) -> pa.DataType:
        return self._schema.field(position).type

    def tables(self, positions: Sequence[int]) -> Iterator[pa.Table]:
        for batch in self._batches(None):
            yield unnamed([*map(batch.column, positions), pa.nulls(len(batch), pa.string())])

    def class_names(self, column: str) -> list[str] | None:
        with suppress(KeyError, TypeError, ValueError):
            features = self._features or json.loads(self._schema.metadata[b"huggingface"])["info"]["features"]
            [names] = _names_within(features[column])
            return list(map(str, names))
        return None


def _names_within(feature: Any) -> list[Any]:
    """Return the names of each `ClassLabel` in a feature, which may be a list of tags or of objects."""
    if isinstance(feature, dict) and isinstance(feature.get("names"), list):
        return [feature["names"]]
    parts = feature.values() if isinstance(feature, dict) else feature if isinstance(feature, list) else ()
    return [names for part in parts for names in _names_within(part)]


def _has_path(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind)) and any(field.name == "path" and is_plain(field.type) for field in kind)


def is_plain(kind: pa.DataType) -> bool:
    """Return whether JSON can carry the values of this type."""
    types = pa.types
    if types.is_dictionary(kind) or types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return is_plain(kind.value_type)
    if types.is_struct(kind):
        return all(is_plain(field.type) for field in kind)
    texts = (types.is_string, types.is_large_string, types.is_string_view)
    return any(test(kind) for test in (*texts, types.is_integer, types.is_floating, types.is_boolean, types.is_null))
