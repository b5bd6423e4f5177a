"""Stores a unit's samples as rows of the plan: their small cells, and references to the bulky ones."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from muster_workers.data.cell_refs import CellRef
from muster_workers.data.parquet import table_of
from muster_workers.interfaces.samples import Sample

_SCHEMA = pa.schema({"index": pa.int64()} | dict.fromkeys(("name", "label", "cells", "places"), pa.large_string()))
_LABEL = ""
"""The key of a label among the cells. No role has it, and a column without a name is never read."""
_KEPT = "\0"
"""What a kept column's name follows among the cells. No text file may hold this character."""


def to_rows(samples: Sequence[Sample]) -> pa.Table:
    rows = []
    for sample in samples:
        cells, label = all_cells(sample), storable(sample.label) if isinstance(sample.label, str) else ""
        cells = cells | {_KEPT + name: cell for name, cell in sample.kept.items()}
        refs = [role for role, cell in cells.items() if isinstance(cell, CellRef)]
        rows.append((sample.number, storable(sample.name), label, json.dumps(cells), json.dumps(refs)))
    return table_of(rows, _SCHEMA)


def from_rows(rows: pa.Table) -> list[Sample]:
    samples = []
    for number, name, label, text, refs in zip(*rows.to_pydict().values(), strict=True):
        cells = json.loads(text)
        cells |= {role: CellRef(*cells[role]) for role in json.loads(refs)}
        kept = {key.removeprefix(_KEPT): cells.pop(key) for key in list(cells) if key.startswith(_KEPT)}
        samples.append(with_cells(Sample(number, name, label, {}, kept=kept), cells))
    return samples


def all_cells(sample: Sample) -> dict[str, Any]:
    """Return the cells, and among them a label that is no text, such as a list of boxes."""
    return sample.cells if isinstance(sample.label, str) else sample.cells | {_LABEL: sample.label}


def with_cells(sample: Sample, cells: dict[str, Any]) -> Sample:
    """Return the sample with these cells, which are laid out as `all_cells` gives them."""
    if _LABEL not in cells:
        return sample._replace(cells=cells)
    return sample._replace(label=cells[_LABEL], cells={role: cell for role, cell in cells.items() if role != _LABEL})


def storable(text: str) -> str:
    """Escape what UTF-8 cannot carry, since a file's name may be no valid Unicode."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
