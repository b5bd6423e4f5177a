"""Finds out which files of a folder the rows of its tables name."""

import posixpath
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from muster.wire.uris import local_path
from muster_workers.data.cell_refs import CellRef
from muster_workers.data.records import Record, Source
from muster_workers.data.schemes.registry import beside

_SAMPLE_ROWS = 1000
_LONGEST_PATH = 4096


class NamedFiles:
    def __init__(self, others: Mapping[str, CellRef], outside: Mapping[str, CellRef]) -> None:
        """`others` are the files beside the tables, and `outside` are those that are not in the chosen split."""
        self._others = {_normalized(file.uri): name for name, file in others.items()}
        self._outside = {_normalized(file.uri) for file in outside.values()}
        self._all = self._outside.union(self._others)

    def unnamed_by(self, tables: Iterable[Source]) -> list[str]:
        """Return the other files that no row names. Reading stops at the first table that names none."""
        unnamed = dict(self._others)
        for table in tables if unnamed else ():
            if not (positions := self._columns_of_files(table)):
                break
            for cells in table.small_cells(positions):
                for uri in _uris_in(cells, table):
                    if uri not in self._outside:
                        unnamed.pop(uri, None)
        return list(unnamed.values())

    def within_split(self, table: Source) -> Source:
        """Return the table without the rows that name a file outside the chosen split."""
        positions = self._columns_of_files(table) if self._outside else []
        return _FilteredSource(table, positions, self._outside) if positions else table

    def _columns_of_files(self, table: Source) -> list[int]:
        return sorted(
            {
                position
                for cells in islice(table.small_cells(range(len(table.columns))), _SAMPLE_ROWS)
                for position, cell in enumerate(cells)
                if not self._all.isdisjoint(_uris_in(cell, table))
            }
        )


class _FilteredSource(Source):
    """A table without the rows that name any of `files`."""

    def __init__(self, table: Source, positions: Sequence[int], files: Container[str]) -> None:
        self._table = table
        self._positions = positions
        self._files = files
        self.name, self.uri, self.columns, self.warnings = table.name, table.uri, table.columns, table.warnings

    def records(self, positions: Sequence[int]) -> Iterator[Record]:
        for record, paths in zip(self._table.records(positions), self._table.small_cells(self._positions), strict=True):
            if not any(uri in self._files for uri in _uris_in(paths, self._table)):
                yield record

    def type_of(self, position: int) -> pa.DataType:
        return self._table.type_of(position)

    def class_names(self, column: str) -> list[str] | None:
        return self._table.class_names(column)


def _uris_in(cell: Any, table: Source) -> Iterator[str]:
    """Yield what the texts in a cell would name if they were paths."""
    cells = [cell]
    while cells:
        if isinstance(cell := cells.pop(), list | dict):
            cells += cell.values() if isinstance(cell, dict) else cell
        elif isinstance(cell, str) and 0 < len(cell) < _LONGEST_PATH:
            try:
                yield _normalized(beside(table.uri, cell.strip()))
            except ValueError:  # It is a text that only looks like a URI.
                continue


def _normalized(uri: str) -> str:
    return posixpath.normpath(local_path(uri) or uri)
