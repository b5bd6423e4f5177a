"""Rows with named columns, whatever file they come from."""

import pickle
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from muster_workers.base.failures import on_temporary_disk
from muster_workers.base.iterators import batched
from muster_workers.data.json_types import array_of

BATCH_ROWS = 1024


class Record(NamedTuple):
    name: str
    """How a person finds the row, such as "line 7"."""
    cells: list[Any]
    """Each cell is a JSON value or a `CellRef`."""
    fault: str = ""
    """Why the row cannot be read. Its cells are then empty."""


class IndexedRecords:
    """Records by their number, as torch's map-style datasets give them. It keeps 8 bytes of memory for each.

    A row of a gzipped or quoted table cannot be found without reading those before it, so the records are written to
    a file once. It holds no open file, and so works from any thread, and in a forked or spawned process on the node.
    """

    def __init__(self, records: Iterable[Record], path: Path) -> None:
        self._path = path
        self._offsets = array("Q")
        with on_temporary_disk(), path.open("xb") as file:
            for record in records:
                self._offsets.append(file.tell())
                pickle.dump(record, file)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, number: int) -> Record:
        with on_temporary_disk(), self._path.open("rb") as file:
            file.seek(self._offsets[number])
            record: Record = pickle.load(file)
        return record


class Source(ABC):
    """The rows of one table, shard, folder or download."""

    name: str
    columns: list[str]
    uri: str = ""
    """The URI from which relative paths in its cells are resolved."""
    file_column: str | None = None
    """The column of each sample's own file, where the format has one."""
    row_is = "row"
    """What messages call one of its rows."""
    warnings: Sequence[str] = ()
    missing = 0
    """How many rows the download that made it failed to get. It grows as `records` is consumed."""

    @abstractmethod
    def records(self, positions: Sequence[int]) -> Iterator[Record]:
        """Yield each row in order, with the cells of the columns at these positions."""

    def indexed(self, positions: Sequence[int], path: Path) -> IndexedRecords:
        """Read `records` once, and return them with a length and access by number. A `CellRef` is not followed.

        `path` is a new file that only the job can write, such as one in `Inputs.own_folder`.
        """
        return IndexedRecords(self.records(positions), path)

    def small_cells(self, positions: Sequence[int]) -> Iterator[list[Any]]:
        """Yield each row's cells without reading a bulky one. Hugging Face's `{bytes, path}` gives only its path."""
        return (record.cells for record in self.records(positions))

    def type_of(self, position: int) -> pa.DataType:
        return pa.string()

    def tables(self, positions: Sequence[int]) -> Iterator[pa.Table]:
        """Yield the rows of `records` as typed Arrow tables. An extra last column holds each row's fault or null."""
        types = [*map(self.type_of, positions), pa.string()]
        for records in batched(self.records(positions), BATCH_ROWS):
            columns = zip(*((*record.cells, record.fault or None) for record in records), strict=True)
            yield unnamed(list(map(array_of, columns, types)))

    def class_names(self, column: str) -> list[str] | None:
        """Return the names of the classes that this column's numbers stand for, if the file gives them."""
        return None


class ListedRows(Source):
    """Rows that are all in memory, each under its name."""

    def __init__(self, rows: Sequence[tuple[str, Mapping[str, Any]]]) -> None:
        self._rows = rows
        self.columns = list({column: None for _, row in rows for column in row})

    def records(self, positions: Sequence[int]) -> Iterator[Record]:
        wanted = [self.columns[position] for position in positions]
        return (Record(name, list(map(row.get, wanted))) for name, row in self._rows)


def unnamed(arrays: list[pa.Array]) -> pa.Table:
    """Return a table whose columns are named by their positions."""
    return pa.table(arrays, [str(position) for position in range(len(arrays))])
