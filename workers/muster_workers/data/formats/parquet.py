"""Parquet files as rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from muster.wire.redaction import redact_uri
from muster_workers.base.failures import BadInput, blame
from muster_workers.data.archives import is_gzipped
from muster_workers.data.formats.base import DataFile, FileFormat
from muster_workers.data.formats.columnar import ColumnarSource, is_plain
from muster_workers.data.inputs import Inputs, file_name
from muster_workers.data.parquet import PARQUET_MAGIC, open_parquet
from muster_workers.data.records import BATCH_ROWS, Record

_SUFFIX = ".parquet"


class ParquetSource(ColumnarSource):
    def __init__(
        self, inputs: Inputs, uri: str, unpacked: Path | None = None, row_groups: list[int] | None = None
    ) -> None:
        """With `row_groups`, it has only their rows."""
        self.is_gzipped = unpacked is not None
        self._row_groups = row_groups
        self._inputs = inputs
        self._unpacked = unpacked
        self.name, self.uri = redact_uri(uri), uri
        with self._opened() as parquet:
            super().__init__(inputs, uri, parquet.schema_arrow)

    def records(self, positions: Sequence[int]) -> Iterator[Record]:
        if self.is_gzipped and not all(is_plain(self.type_of(position)) for position in positions):
            raise BadInput(f"{self.name} is gzipped, so its files cannot be read in parts; unpack it")
        return super().records(positions)

    def row_group_sizes(self) -> list[int]:
        with self._opened() as parquet:
            return [parquet.metadata.row_group(number).num_rows for number in range(parquet.num_row_groups)]

    def _batches(self, columns: list[str] | None, paths_of: Sequence[str] = ()) -> Iterator[pa.RecordBatch]:
        wanted = None if columns is None else [*columns, *(f"{name}.path" for name in paths_of)]
        with self._opened() as parquet:
            yield from parquet.iter_batches(BATCH_ROWS, self._row_groups, wanted, use_threads=False)

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        with (
            self._unpacked.open("rb") if self._unpacked else self._inputs.open(self.uri) as file,
            blame(BadInput, f"Cannot read {self.name} as Parquet"),
        ):
            yield open_parquet(file, self.name)


def _is_named_parquet(file: DataFile) -> bool:
    """Return whether the name settles the format. Such a file is read in byte ranges, and never copied whole."""
    return file_name(file.uri).lower().endswith(_SUFFIX)


def _open(file: DataFile) -> ParquetSource:
    is_packed = not _is_named_parquet(file) and is_gzipped(file.inputs.file(file.uri))
    return ParquetSource(file.inputs, file.uri, file.inputs.gunzipped(file.uri) if is_packed else None)


FORMAT = FileFormat(
    (_SUFFIX,), matches=lambda file: _is_named_parquet(file) or file.head.startswith(PARQUET_MAGIC), open=_open
)
