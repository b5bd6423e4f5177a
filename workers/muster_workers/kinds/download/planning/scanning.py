"""Divides each file of a manifest into pieces that any rank can read.

A Parquet file's pieces are runs of its row groups. Any other source can only be read from its start, so its rows are
spilled to the store as Arrow streams.
"""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from muster.wire import limits
from muster.wire.kinds.download import DownloadParams
from muster.wire.redaction import redact_uri
from muster_workers.base.failures import BadInput
from muster_workers.data.formats.parquet import ParquetSource
from muster_workers.data.inputs import Inputs
from muster_workers.data.text import Empty
from muster_workers.interfaces.commits import Partial
from muster_workers.interfaces.planning_steps import PlanningSteps, Step
from muster_workers.kinds.download.planning.listings import is_prefix_of_files, list_prefix, list_repository
from muster_workers.kinds.download.planning.manifest import (
    Manifest,
    ManifestFile,
    inline_manifest,
    manifest_files,
    open_manifest,
)

PIECE_ROWS = 100_000
_PIECE_BYTES = 2**24


class Scan(Step):
    uri: str | None
    """Of a file or a listing. None stands for the inline `urls`."""
    version: str | None = None
    is_listing: bool = False
    """If so, each row has its file's true `path` and `size`."""


class RowGroups(Partial):
    uri: str
    version: str
    positions: dict[str, int]
    numbers: list[int]


class Piece(Partial):
    rows: int
    name: str
    """What messages call its file."""
    place: str | RowGroups
    """A text is the key of an Arrow stream."""


class WithSchema(Partial):
    serialized_schema: bytes = pa.schema([]).serialize().to_pybytes()

    @property
    def arrow_schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(self.serialized_schema))


class Scanned(WithSchema):
    pieces: list[Piece] = []
    warnings: list[str] = []
    revision: str | None = None


class Scanner:
    def __init__(self, params: DownloadParams, inputs: Inputs, steps: PlanningSteps) -> None:
        self._params = params
        self._inputs = inputs
        self._steps = steps

    def scans(self, commit: str | None, warnings: list[str]) -> list[Scan]:
        params, uri = self._params, self._params.manifest
        if uri is None:
            return [Scan(uri=None)]
        if params.is_from_hub or is_prefix_of_files(uri, params, self._inputs):
            return [Scan(uri=uri, version=commit, is_listing=True)]
        return [Scan(uri=file.uri, version=file.version) for file in manifest_files(uri, self._inputs, warnings)]

    def scan(self, scan: Scan) -> Scanned:
        params, inputs = self._params, self._inputs
        if scan.uri is None:
            return self._spilled(inline_manifest(params.urls or []), "`urls`")
        if params.is_from_hub:
            return self._spilled(list_repository(scan.uri, params, scan.version, inputs), scan.uri)
        if scan.is_listing:
            return self._spilled(list_prefix(scan.uri, params, inputs), scan.uri)
        try:
            file = open_manifest(scan.uri, params, inputs)
        except Empty:
            return Scanned()
        if isinstance(source := file.source, ParquetSource) and not source.is_gzipped:
            return _scanned(file.manifest(), self._row_groups(source, file.positions))
        return self._spilled(file.manifest(), source.name)

    def read(self, piece: Piece) -> Iterator[pa.Table]:
        """Yield the piece's rows, as `Manifest.tables` has them."""
        if isinstance(place := piece.place, str):
            return (pa.table(batch) for batch in pa.ipc.open_stream(self._inputs.store.get(place)))
        if self._inputs.version(place.uri) != place.version:
            raise BadInput(f"{redact_uri(place.uri)} changed while the job was planned; retry it")
        source = ParquetSource(self._inputs, place.uri, row_groups=place.numbers)
        return iter(ManifestFile(source, place.positions).manifest().tables)

    def _row_groups(self, source: ParquetSource, positions: dict[str, int]) -> Iterator[Piece]:
        version, sizes = self._inputs.version(source.uri), source.row_group_sizes()
        numbers, rows = [], 0
        for number, size in enumerate(sizes):
            numbers.append(number)
            if (rows := rows + size) >= PIECE_ROWS or number == len(sizes) - 1:
                place = RowGroups(uri=source.uri, version=version, positions=positions, numbers=numbers)
                yield Piece(rows=rows, name=source.name, place=place)
                numbers, rows = [], 0

    def _spilled(self, manifest: Manifest, name: str) -> Scanned:
        return _scanned(manifest, self._spill(map(_without_views, manifest.tables), name))

    def _spill(self, tables: Iterator[pa.Table], name: str) -> Iterator[Piece]:
        spilled = 0
        for first in tables:
            sink, rows = pa.BufferOutputStream(), len(first)
            with pa.ipc.new_stream(sink, first.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as stream:
                stream.write_table(first)
                while rows < PIECE_ROWS and sink.tell() < _PIECE_BYTES and (table := next(tables, None)) is not None:
                    stream.write_table(table)
                    rows += len(table)
                    self._inputs.beat()
            yield Piece(rows=rows, name=name, place=self._steps.spill(sink.getvalue().to_pybytes()))
            spilled += rows
            if self._params.format == "files" and spilled > limits.PLAIN_FILES:  # The planner refuses the job.
                return


def _without_views(table: pa.Table) -> pa.Table:
    """A slice of a view would be spilled with all the bytes of the batch that it is from."""
    plain = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
    columns = [column.cast(plain[column.type]) if column.type in tuple(plain) else column for column in table.columns]
    return pa.table(columns, table.column_names)


def _scanned(manifest: Manifest, pieces: Iterable[Piece]) -> Scanned:
    return Scanned(
        serialized_schema=manifest.schema.serialize().to_pybytes(),
        pieces=list(pieces),
        warnings=manifest.warnings,
        revision=manifest.revision,
    )
