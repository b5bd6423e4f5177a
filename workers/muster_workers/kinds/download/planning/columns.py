"""Gives the rows of all of a manifest's files the same columns and types."""

from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from muster_workers.base.failures import BadInput, blame
from muster_workers.data.json_types import JSON_TEXT, array_of, rows_in
from muster_workers.kinds.download.outcomes import FAULT


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    types: dict[str, list[pa.DataType]] = {}
    for schema in schemas:
        for field in schema:
            types.setdefault(field.name, []).append(field.type)
    return pa.schema({name: _common_type(each) for name, each in types.items()} | {"url": pa.string()})


def conformed(table: pa.Table, schema: pa.Schema, file_name: str) -> pa.Table:
    """Return one file's rows with the columns of `schema`, and then `FAULT`."""
    found = dict(zip(table.column_names, table.columns, strict=True))
    with blame(BadInput, f"Cannot read {file_name}"):
        columns = {each.name: _as_type(found.get(each.name), each.type, len(table)) for each in schema}
        url = pc.utf8_trim_whitespace(columns["url"]).fill_null("")
    return pa.table(columns | {"url": url, FAULT: found[FAULT]})


def _common_type(types: Sequence[pa.DataType]) -> pa.DataType:
    """Return the type for a column on which files differ: the widest of their types, or else JSON text."""
    if pa.int64() in types and any(map(pa.types.is_floating, types)):  # Neither type holds all of the other.
        return JSON_TEXT
    try:
        schemas = (pa.schema({"": _simplified(type)}) for type in types)
        return pa.unify_schemas(list(schemas), promote_options="permissive").types[0]
    except pa.ArrowException:
        return JSON_TEXT


def _simplified(type: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(type):
        return _simplified(type.value_type)
    if pa.types.is_timestamp(type) and type.unit == "ns":  # Python's times end at microseconds.
        return pa.timestamp("us", type.tz)
    return pa.string() if type in (pa.large_string(), pa.string_view()) else type


def _as_type(column: pa.ChunkedArray | None, type: pa.DataType, rows: int) -> pa.ChunkedArray | pa.Array:
    if column is None:
        return pa.nulls(rows, type)
    if column.type == type or JSON_TEXT not in (column.type, type):
        return column.cast(type, safe=not pa.types.is_timestamp(type))
    cells = [row[""] for row in rows_in(pa.table({"": column}))]
    return array_of(cells if type == JSON_TEXT else [cell if cell is None else str(cell) for cell in cells], type)
