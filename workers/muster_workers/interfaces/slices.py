"""The columns of an evaluation's predictions that were copied from its data, and the slices that they cut."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from muster._text.sorting import natural_order
from muster_workers.metrics.bounds import Array

_KEPT = b"muster_kept"
"""The key in a field's metadata under which it has its name in the data."""


def with_kept(rows: pa.Table, kept: Mapping[str, pa.Array]) -> pa.Table:
    """Append the kept columns. One whose name the task has taken gets `data_` before it."""
    taken = {*rows.column_names, *kept}
    for name, values in kept.items():
        stored = name
        while stored in rows.column_names or (stored != name and stored in taken):
            stored = f"data_{stored}"
        rows = rows.append_column(pa.field(stored, values.type, metadata={_KEPT: name}), values)
    return rows


def kept_in(schema: pa.Schema) -> dict[str, str]:
    """Return the name of each kept column, by its name in the data."""
    return {field.metadata[_KEPT].decode(): field.name for field in schema if _KEPT in (field.metadata or ())}


def of_the_task(schema: pa.Schema) -> pa.Schema:
    """Return the schema without the kept columns, so that none is taken for a metric or a verdict."""
    kept = kept_in(schema).values()
    return pa.schema(field for field in schema if field.name not in kept)


def rows_by_value(column: pa.ChunkedArray) -> dict[str, Array]:
    """Return the positions of each value's rows, in natural order. A missing value counts as the empty text."""
    rows = defaultdict[str, list[int]](list)
    for row, value in enumerate(column.to_pylist()):
        rows[slice_name(value)].append(row)
    return {name: np.array(rows[name]) for name in sorted(rows, key=natural_order)}


def slice_name(value: object) -> str:
    """Spell a value as a CSV would, so that a slice has one name whatever file held the data."""
    if value is None or value != value:  # pandas writes NaN for none, and then makes fractions of whole numbers.
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value).strip()
