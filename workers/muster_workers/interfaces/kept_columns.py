"""The data's columns that are copied into the predictions. Planning fixes their types, so all shards agree."""

import base64
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

import pyarrow as pa

from muster.wire import limits
from muster.wire.task_params import TaskParams
from muster_workers.base.failures import BadInput, blame
from muster_workers.data.cell_refs import CellReader, CellRef, Unreadable
from muster_workers.data.formats.delimited import Column
from muster_workers.data.inputs import Inputs
from muster_workers.data.json_types import JSON_TEXT, array_of
from muster_workers.data.records import Source
from muster_workers.data.text import decoded
from muster_workers.interfaces.samples import Sample
from muster_workers.interfaces.slices import slice_name

_NAME = "sample"
"""Stands for each sample's name, unless the data has such a column."""
_TEXT = "text"
"""The column in which folders and shards have their text files."""


class KeptColumns:
    def __init__(self, params: TaskParams) -> None:
        self._types: dict[str, dict[pa.DataType, None]] = {name: {} for name in params.kept_columns}
        self._slices: dict[str, set[str]] = {name: set() for name in params.slice_columns}
        self._declared: dict[str, pa.DataType] = {}

    def positions_in(self, source: Source) -> list[int]:
        """Begin a source, and return the positions of the cells that `of_row` takes."""
        names = [name for name in self._types if name != _NAME or name in source.columns]
        columns = (Column("slices" if name in self._slices else "keep", name, ()) for name in names)
        positions = [column.find(source.columns, source.name) for column in columns]
        self._declared = dict(zip(names, map(source.type_of, positions), strict=True))
        return positions

    def of_row(self, sample_name: str, cells: Sequence[Any]) -> dict[str, Any]:
        row = dict(zip(self._declared, cells, strict=True))
        for name, types in self._types.items():
            cell, declared = row.setdefault(name, sample_name), self._declared.get(name, pa.string())
            if not isinstance(cell, CellRef) and declared in (pa.string(), JSON_TEXT):  # Untyped files declare these.
                declared = _type_of(cell)
            elif declared == pa.string() and name != _TEXT:
                declared = pa.binary()
            types[declared] = None
        return row

    def note(self, sample: Sample) -> None:
        """Refuse a column in `slices` that cannot cut the samples into groups."""
        for name, seen in self._slices.items():
            if isinstance(cell := sample.kept[name], CellRef | list | dict | bytes):
                raise BadInput(f"`slices` names {name!r}, but in {sample.name} that is no short text or number")
            seen.add(slice_name(cell))
            if len(seen) > limits.SLICES:
                raise BadInput(f"`slices` names {name!r}, which has more than the limit of {limits.SLICES:,} values")

    def serialized_schema(self) -> str:
        schema = pa.schema({name: _common(list(types)) for name, types in self._types.items()})
        return base64.b64encode(schema.serialize()).decode() if self._types else ""


def _type_of(cell: Any) -> pa.DataType:
    with suppress(ValueError, TypeError, OverflowError):
        if "struct<>" not in str(found := pa.string() if isinstance(cell, str) else pa.array([cell]).type):
            return found  # Parquet cannot hold a record without fields.
    return JSON_TEXT


def _common(types: Sequence[pa.DataType]) -> pa.DataType:
    """Return the type that holds values of all these, or else JSON text."""
    with suppress(pa.ArrowException):
        schemas = [pa.schema({"": each}) for each in types or [pa.null()]]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return JSON_TEXT


def kept_arrays(samples: Sequence[Sample], schema: str, inputs: Inputs, encoding: str | None) -> dict[str, pa.Array]:
    """Return the samples' kept columns. A file's content takes its place, or null if it cannot be read."""
    arrays = {}
    for field in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(schema))) if schema else ():
        cells = [sample.kept[field.name] for sample in samples]
        if not (refs := [cell for cell in cells if isinstance(cell, CellRef)]):
            arrays[field.name] = array_of(cells, field.type)
            continue
        with closing(CellReader(inputs)) as reader:
            contents = (_content(each, field.type, encoding) for each in reader.read(refs))
            cells = [next(contents) if isinstance(cell, CellRef) else cell for cell in cells]
        with blame(BadInput, f"The column {field.name!r} in `keep` has values of different types"):
            arrays[field.name] = pa.array(cells, field.type)
    return arrays


def _content(read: Any, wanted: pa.DataType, encoding: str | None) -> Any:
    try:
        return None if isinstance(read, Unreadable) else decoded(read, encoding) if wanted == pa.string() else read
    except Unreadable:
        return None
