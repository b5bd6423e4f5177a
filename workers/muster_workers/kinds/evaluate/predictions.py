"""Puts the units' scores back in the data's order, a sort window at a time."""

import tempfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from muster_workers.data.parquet import FORMAT, from_parquet, schema_of
from muster_workers.inference.scoring import joined, unified
from muster_workers.interfaces.task import Task
from muster_workers.interfaces.task_metrics import TaskMetrics

UNIT = "#unit"
"""A column with the number of the unit that scored the row. No task's column may have this name."""


def publish(
    task: Task[Any], metrics: TaskMetrics, stretches: Sequence[int], scores: Sequence[bytes], *, has_parts: bool
) -> pa.Table:
    """Save `predictions.parquet`, and return the columns that the result needs, with `UNIT`.

    `scores` has each unit's Parquet, which is empty if it scored nothing, and `stretches` the units in each window.
    """
    schema = unified(schema_of(each) for each in scores if each)
    added = task.score_together(
        lambda columns: joined([from_parquet(each, ["index", *columns]) for each in scores if each]).select(columns)
    )
    own, schema = schema, schema if added is None else pa.unify_schemas([schema, added.schema])
    wanted = {"index", "sample_hash", *metrics.columns(schema), *task.summary_columns(schema)}
    kept, units, done = [], enumerate(scores), 0
    published = task.published(schema.empty_table()).schema.with_metadata(FORMAT)
    with tempfile.NamedTemporaryFile() as file:
        with pq.ParquetWriter(file.name, published, compression="zstd") as writer:
            for count in stretches:
                tables = [_of_unit(number, each) for number, each in islice(units, count) if each]
                window = joined([own.append(pa.field(UNIT, pa.int32())).empty_table(), *tables])
                window = task.join_parts(window) if has_parts else window
                window, done = _beside(window, added, done), done + len(window)
                writer.write_table(task.published(window.drop_columns(UNIT)))
                kept.append(window.select([name for name in window.column_names if name in wanted | {UNIT}]))
                task.context.rank.meter.beat()
        task.context.rank.save_file("predictions.parquet", Path(file.name))
    return pa.concat_tables(kept)


def _beside(window: pa.Table, added: pa.Table | None, first_row: int) -> pa.Table:
    if added is not None:
        for name in added.column_names:
            window = window.append_column(name, added[name].slice(first_row, len(window)))
    return window


def _of_unit(number: int, data: bytes) -> pa.Table:
    table = from_parquet(data)
    return table.append_column(UNIT, pa.array(np.full(len(table), number, np.int32)))
