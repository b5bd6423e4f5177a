"""Puts the units' scores back in the data's order, a sort window at a time."""

import tempfile
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from muster_workers.data.parquet import FORMAT, from_parquet, schema_of
from muster_workers.inference.scoring import joined, unified
from muster_workers.interfaces.slices import with_kept
from muster_workers.interfaces.task import Task
from muster_workers.interfaces.task_metrics import TaskMetrics

UNIT = "#unit"
"""A column with the number of the unit that scored the row. No task's column may have this name."""


class Published(NamedTuple):
    """What the result needs of the predictions."""

    scores: pa.Table
    """It has the column `UNIT` too."""
    slice_columns: dict[str, pa.ChunkedArray]


def publish(
    task: Task[Any],
    metrics: TaskMetrics,
    stretches: Sequence[int],
    scores: Sequence[bytes],
    kept_of: Callable[[pa.Table], dict[str, pa.Array]],
    *,
    has_parts: bool,
) -> Published:
    """Save `predictions.parquet`.

    `scores` has each unit's Parquet, which is empty if it scored nothing, and `stretches` the units in each window.
    `kept_of` gives the data's kept columns for rows with `index` and `UNIT`.
    """
    schema = unified(schema_of(each) for each in scores if each)
    added = task.score_together(
        lambda columns: joined([from_parquet(each, ["index", *columns]) for each in scores if each]).select(columns)
    )
    nothing = schema.append(pa.field(UNIT, pa.int32())).empty_table()
    schema = schema if added is None else pa.unify_schemas([schema, added.schema])
    wanted = {"index", "sample_hash", UNIT, *metrics.columns(schema), *task.summary_columns(schema)}
    needed, units, done = [], enumerate(scores), 0
    slice_columns: dict[str, list[pa.Array]] = {name: [] for name in task.params.slice_columns}
    published = with_kept(task.published(schema.empty_table()), kept_of(nothing)).schema.with_metadata(FORMAT)
    with tempfile.NamedTemporaryFile() as file:
        with pq.ParquetWriter(file.name, published, compression="zstd") as writer:
            for count in stretches:
                window = joined([nothing, *(_of_unit(number, each) for number, each in islice(units, count) if each)])
                window = task.join_parts(window) if has_parts else window
                window, done, kept = _beside(window, added, done), done + len(window), kept_of(window)
                writer.write_table(with_kept(task.published(window.drop_columns(UNIT)), kept))
                needed.append(window.select([name for name in window.column_names if name in wanted]))
                for name, chunks in slice_columns.items():
                    chunks.append(kept[name])
                task.context.rank.meter.beat()
        task.context.rank.save_file("predictions.parquet", Path(file.name))
    return Published(pa.concat_tables(needed), {name: pa.chunked_array(each) for name, each in slice_columns.items()})


def _beside(window: pa.Table, added: pa.Table | None, first_row: int) -> pa.Table:
    if added is not None:
        for name in added.column_names:
            window = window.append_column(name, added[name].slice(first_row, len(window)))
    return window


def _of_unit(number: int, data: bytes) -> pa.Table:
    table = from_parquet(data)
    return table.append_column(UNIT, pa.array(np.full(len(table), number, np.int32)))
