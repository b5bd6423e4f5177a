"""The numbers that a program logs by step: their table, and the thinned curves that a page or a report draws."""

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from muster_workers.base.blocks import Curves
from muster_workers.data.parquet import FORMAT, from_parquet
from muster_workers.data.schemes.remote import open_stored
from muster_workers.storage import Storage, Stored

SCHEMA = pa.schema({"step": pa.int64(), "name": pa.string(), "value": pa.float64()})

_CURVES_KEY = "muster_curves"
_MOST_CURVES = 48
_BUCKETS = 200


def merged(tables: Sequence[pa.Table]) -> pa.Table:
    """Return one row for each name and step, sorted by both. Where several rows have them, the last one counts."""
    rows = pa.concat_tables([SCHEMA.empty_table(), *tables])
    last = rows.group_by(["name", "step"], use_threads=False).aggregate([("value", "last")])
    table = pa.table([last["step"], last["name"], last["value_last"]], schema=SCHEMA)
    return table.sort_by([("step", "ascending"), ("name", "ascending")])


def with_curves(table: pa.Table) -> bytes:
    """Return the table as Parquet, with its thinned curves in the footer, so that drawing them reads no row."""
    names = sorted(pc.unique(table["name"]).to_pylist())
    curves = {name: _thinned(table.filter(pc.equal(table["name"], name))) for name in names[:_MOST_CURVES]}
    footer = {**FORMAT, _CURVES_KEY: json.dumps([curves, len(names) - len(curves)])}
    pq.write_table(table.replace_schema_metadata(footer), sink := pa.BufferOutputStream(), compression="zstd")
    return bytes(sink.getvalue())


def curves_at(storage: Storage, stored: Stored) -> Curves:
    """Return the curves of a file that `with_curves` made."""
    curves, left_out = json.loads(pq.read_metadata(open_stored(storage, stored)).metadata[_CURVES_KEY.encode()])
    series = {name: [(step, float(value)) for step, value in points] for name, points in curves.items()}
    return Curves("Curves", series, note=f"metrics.parquet has {left_out:,} more." if left_out else "")


def last_values_at(storage: Storage, stored: Stored) -> dict[str, float]:
    """Return each name's value at its last step."""
    table = from_parquet(storage.get(stored.key))
    last = table.group_by("name", use_threads=False).aggregate([("value", "last")])
    return dict(sorted(zip(last["name"].to_pylist(), last["value_last"].to_pylist(), strict=True)))


def points_at(storage: Storage, stored: Stored, most: int) -> dict[str, list[tuple[int, float]]]:
    """Return the points of every name. Where they are over about `most` in all, the long curves are thinned."""
    table = from_parquet(storage.get(stored.key))
    names = pc.unique(table["name"]).to_pylist()
    buckets = len(table) if len(table) <= most else max(most // len(names) // 2, 1)
    return {name: _thinned(table.filter(pc.equal(table["name"], name)), buckets) for name in names}


def _thinned(rows: pa.Table, buckets: int = _BUCKETS) -> list[tuple[int, float]]:
    """Keep the ends and each bucket's least and greatest value, so that no spike is lost. A NaN counts as both."""
    steps, values = rows["step"].to_numpy(), rows["value"].to_numpy()
    kept = {0, len(steps) - 1}
    for bucket in np.array_split(np.arange(len(steps)), min(buckets, len(steps))):
        kept |= {bucket[values[bucket].argmin()], bucket[values[bucket].argmax()]}
    return [(int(steps[row]), float(values[row])) for row in sorted(kept)]
