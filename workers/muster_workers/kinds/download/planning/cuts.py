"""Divides a manifest's rows into runs of whole shards, each of which one rank makes."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

import pyarrow as pa

from muster_workers.base.failures import BadInput
from muster_workers.interfaces.planning_steps import Step
from muster_workers.kinds.download.planning import scanning
from muster_workers.kinds.download.planning.columns import conformed
from muster_workers.kinds.download.planning.scanning import Piece, WithSchema


class Cut(Step, WithSchema):
    first_row: int
    rows: int
    pieces: list[Piece]
    skipped: int
    """The rows of the first piece that belong to the cut before."""
    is_listing: bool
    is_packed: bool

    def tables(self, read: Callable[[Piece], Iterable[pa.Table]]) -> Iterator[pa.Table]:
        """Yield the cut's rows in batches of the whole manifest's schema."""
        schema, position = self.arrow_schema, -self.skipped
        for piece in self.pieces:
            for table in read(piece):
                own = table[max(-position, 0) : self.rows - position]
                yield own if self.is_listing else conformed(own, schema, piece.name)
                if (position := position + len(table)) >= self.rows:
                    return
        raise BadInput(f"{self.pieces[-1].name} has fewer rows than its metadata says")


def cuts_of(
    pieces: Sequence[Piece], schema: pa.Schema, shard_size: int, *, is_listing: bool, as_one: bool
) -> list[Cut]:
    """Return the cuts. Each begins with the first shard that begins in some piece, so few rows are read twice."""
    starts = list(accumulate((piece.rows for piece in pieces), initial=0))
    bounds = [0]
    for start in [] if as_one else starts:
        if bounds[-1] + scanning.PIECE_ROWS <= (bound := start + -start % shard_size) < starts[-1]:
            bounds.append(bound)
    serialized, cuts = schema.serialize().to_pybytes(), []
    for first_row, stop in pairwise([*bounds, starts[-1]]):
        first = bisect_right(starts, first_row) - 1
        cuts.append(
            Cut(
                serialized_schema=serialized,
                first_row=first_row,
                rows=stop - first_row,
                pieces=list(pieces[first : bisect_left(starts, stop)]),
                skipped=first_row - starts[first],
                is_listing=is_listing,
                is_packed=starts[-1] > scanning.PIECE_ROWS,
            )
        )
    return cuts


def in_shards(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """Yield the same rows in tables of `size`, the last of which may be shorter."""
    held, count = [], 0
    for table in tables:
        held.append(table)
        count += len(table)
        while count >= size:
            joined = pa.concat_tables(held)
            yield joined[:size].combine_chunks()
            held, count = [joined[size:]], count - size
    if count:
        yield pa.concat_tables(held).combine_chunks()
