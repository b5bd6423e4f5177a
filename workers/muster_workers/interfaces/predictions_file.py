"""Reads chosen rows of a stored `predictions.parquet`, without holding the others in memory."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from muster.wire.samples import PREDICTIONS, ScoredSample
from muster_workers.data.parquet import check_format, open_parquet
from muster_workers.data.schemes.remote import open_stored
from muster_workers.interfaces.scored_samples import is_shown, scored_sample
from muster_workers.interfaces.slices import of_the_task
from muster_workers.interfaces.task_metrics import TaskMetrics
from muster_workers.metrics.bounds import Array
from muster_workers.storage import Storage, Stored

_BATCH_BYTES = 2**22
_MOST_BATCH_ROWS = 512  # A row group's size understates a long text that repeats, since that is stored once.


class PredictionsFile:
    """It is opened at its first use. A row's position counts from 0, and is not its `index`."""

    def __init__(self, storage: Storage, stored: Stored, metrics: TaskMetrics) -> None:
        self._source = open_stored(storage, stored)
        self._metrics = metrics

    def __len__(self) -> int:
        return int(self._file.metadata.num_rows)

    @cached_property
    def schema(self) -> pa.Schema:
        """Of the task's own columns."""
        return of_the_task(self._file.schema_arrow)

    @cached_property
    def row_groups(self) -> list[range]:
        """The positions of each row group's rows."""
        sizes = (self._file.metadata.row_group(group).num_rows for group in range(self._file.num_row_groups))
        return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]

    @property
    def has_verdicts(self) -> bool:
        """Whether the task says which samples are right."""
        return bool(self._metrics.correct_columns(self.schema))

    def read(self, group: int, columns: list[str]) -> pa.Table:
        """Return whole columns of a row group. Long texts are for `batches`."""
        return self._file.read_row_group(group, columns, use_threads=False)

    def correct(self, group: int) -> pa.ChunkedArray:
        """Return whether each row of a row group is right."""
        return self._metrics.correct(self.read(group, self._metrics.correct_columns(self.schema)))

    def batches(self, group: int, positions: Array) -> Iterator[tuple[Array, pa.Table]]:
        """Yield a row group's rows at these ascending positions, a few at a time, each batch after its positions."""
        rows = self.row_groups[group]
        positions, start = positions[slice(*np.searchsorted(positions, [rows.start, rows.stop]))], rows.start
        if not len(positions):
            return
        size = _BATCH_BYTES * len(rows) // (self._file.metadata.row_group(group).total_byte_size + 1)
        columns = [field.name for field in self._file.schema_arrow if is_shown(field)]
        for batch in self._file.iter_batches(min(size + 1, _MOST_BATCH_ROWS), [group], columns, use_threads=False):
            here, positions = np.split(positions, [np.searchsorted(positions, start + len(batch))])
            if len(here):
                yield here, pa.table(batch.take(here - start))
            if not len(positions):
                return
            start += len(batch)

    def as_samples(self, rows: pa.Table, most_characters: int) -> Iterator[ScoredSample]:
        """Yield the rows of a batch as samples, with each column cut to `most_characters`."""
        own = rows.select(of_the_task(rows.schema).names)
        for row, correct in enumerate(self._metrics.correct(own).to_pylist()):
            yield scored_sample(rows.slice(row, 1).to_pylist()[0], correct, most_characters)

    def samples_at(self, positions: Sequence[int], most_characters: int) -> Iterator[ScoredSample]:
        """Yield the samples at these positions, in the file's order."""
        ascending = np.unique(np.array(positions, np.int64))
        for group in range(len(self.row_groups)):
            for _, rows in self.batches(group, ascending):
                yield from self.as_samples(rows, most_characters)

    @cached_property
    def _file(self) -> pq.ParquetFile:
        return check_format(open_parquet(self._source, PREDICTIONS))
