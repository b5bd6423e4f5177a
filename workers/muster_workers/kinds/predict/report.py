"""The report of predictions: how many there are, their first rows, and how they came about."""

from collections.abc import Iterator
from typing import Any

from muster.wire.kinds.predict import PredictResult
from muster_workers.base.blocks import Block, Cell, Figures, Table, warnings
from muster_workers.base.numbers import exact, short
from muster_workers.data.parquet import open_parquet
from muster_workers.data.schemes.remote import open_stored
from muster_workers.inference.report import counts, origin_of
from muster_workers.storage import Storage, Stored

_ROWS = 10
_ITEMS = 4
_CHARACTERS = 300


def report(result: PredictResult, storage: Storage, first_shard: Stored) -> Iterator[Block]:
    yield Figures("", counts(result) | {"Shards": exact(result.shards), "Size": short(result.bytes, "bytes")})
    yield warnings(result.warnings)
    first = next(open_parquet(open_stored(storage, first_shard), "The first shard").iter_batches(_ROWS))
    rows = [list(map(_cell, row.values())) for row in first.to_pylist()]
    yield Table("First predictions", rows, first.schema.names, note=f"All are in {result.dataset}.")
    yield Table("Fields", list(result.fields.items()))
    yield from origin_of(result)


def _cell(value: Any) -> Cell:
    if value is None or isinstance(value, int | float):
        return value
    text = value if isinstance(value, str) else _abridged(value)
    return text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]}..."


def _abridged(value: Any) -> str:
    match value:
        case list():
            more = [f"and {len(value) - _ITEMS:,} more"] * (len(value) > _ITEMS)
            return f"[{', '.join([*map(_abridged, value[:_ITEMS]), *more])}]"
        case dict():
            return f"({', '.join(f'{name} {_abridged(item)}' for name, item in value.items())})"
        case float():
            return f"{value:.4g}"
        case bytes():
            return short(len(value), "bytes")
    return str(value)
