"""Stores the rows of many shards in one object. For a long manifest, an object for each costs more than all else."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

import pyarrow as pa
from pydantic import BaseModel

from muster_workers.data.parquet import from_parquet, to_parquet
from muster_workers.interfaces.context import RankContext
from muster_workers.interfaces.planning_steps import PlanningSteps
from muster_workers.interfaces.plans import Unit, rows_sha256
from muster_workers.storage import layout

_PACK_BYTES = 2**23


class Pack(BaseModel):
    """Parquet files, end to end."""

    first_unit: int
    sha256: str
    bounds: list[int]
    """Where each file begins, and where the last one ends."""


def pack(
    tables: Iterable[pa.Table], first_unit: int, context: RankContext, steps: PlanningSteps
) -> tuple[list[Unit], list[Pack]]:
    """Store each table as a unit."""
    units, packs, content, bounds = list[Unit](), list[Pack](), bytearray(), [0]

    def flush() -> None:
        first = units[1 - len(bounds)].number
        packs.append(Pack(first_unit=first, sha256=steps.keep(bytes(content)), bounds=bounds.copy()))
        del content[:], bounds[1:]

    for number, table in enumerate(tables, first_unit):
        if len(content) >= _PACK_BYTES:
            flush()
        units.append(Unit(number=number, size=len(table), rows_sha256=rows_sha256(table)))
        content += to_parquet(table)
        bounds.append(len(content))
        context.meter.beat()
    flush()
    return units, packs


def unpack(packs: Sequence[Pack], context: RankContext, unit: Unit) -> pa.Table:
    found = packs[bisect_right(packs, unit.number, key=lambda each: each.first_unit) - 1]
    start, stop = found.bounds[unit.number - found.first_unit :][:2]
    key = layout.plan_data_key(context.assignment.job_id, found.sha256)
    return from_parquet(b"".join(context.storage.stream(key, start, stop)))
