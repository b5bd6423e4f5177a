"""Plans a download: scans the manifest's files, cuts their rows into shards, and finds the repeated URLs."""

from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

from muster.wire import limits
from muster.wire.kinds.download import DownloadParams
from muster.wire.redaction import redact_uri
from muster_workers.base.failures import BadInput
from muster_workers.data import shards
from muster_workers.interfaces.commits import Partial
from muster_workers.interfaces.context import RankContext
from muster_workers.interfaces.planning_steps import PlanningSteps
from muster_workers.interfaces.plans import MOST_WARNINGS, Unit
from muster_workers.kinds.download.names import with_file_names
from muster_workers.kinds.download.planning import scanning
from muster_workers.kinds.download.planning.columns import common_schema
from muster_workers.kinds.download.planning.cuts import Cut, cuts_of, in_shards
from muster_workers.kinds.download.planning.exclusions import hash_excluded_files
from muster_workers.kinds.download.planning.packs import Pack, pack
from muster_workers.kinds.download.planning.plan import DownloadPlan
from muster_workers.kinds.download.planning.scanning import Scan, Scanned, Scanner
from muster_workers.kinds.download.planning.url_duplicates import UrlDuplicates, find_url_duplicates, url_hashes


class _Shards(Partial):
    """What one `Cut` made."""

    units: list[Unit]
    packs: list[Pack]
    url_hashes: list[tuple[int, str]]
    """With `dedupe`, the first row and the key of each block of their URLs' hashes."""


class Planner:
    def __init__(
        self, params: DownloadParams, context: RankContext, store_units: Callable[[Iterable[pa.Table]], list[Unit]]
    ) -> None:
        self._params = params
        self._context = context
        self._store_units = store_units
        self._steps = PlanningSteps(context)
        self._scanner = Scanner(params, context.inputs, self._steps)
        self._leads = context.group.rank == 0

    def plan(self, commit: str | None) -> DownloadPlan | None:
        """Return the plan on rank 0. Every rank calls this. A repository is read at `commit`, if there is one."""
        params, warnings = self._params, list[str]()
        excluded = hash_excluded_files(params.exclude, self._context, self._steps, warnings) if params.exclude else []
        scans = self._scanner.scans(commit, warnings) if self._leads else []
        scanned = self._steps.map(self._scanner.scan, scans, Scanned, "manifest file")
        cuts = self._cuts(scans[0], scanned) if self._leads else []
        made = self._steps.map(self._cut, cuts, _Shards, "run of shards")
        duplicates = UrlDuplicates()
        if params.dedupe:
            blocks = [block for each in made for block in each.url_hashes]
            duplicates = find_url_duplicates(blocks, self._context, self._steps)
        if not self._leads:
            return None
        return DownloadPlan(
            units=[unit for each in made for unit in each.units],
            columns=[name for name in cuts[0].arrow_schema.names if name not in shards.OWN_COLUMNS],
            is_listing=scans[0].is_listing,
            revision=scanned[0].revision,
            warnings=[*warnings, *(warning for each in scanned for warning in each.warnings)][:MOST_WARNINGS],
            packs=[one for each in made for one in each.packs],
            url_duplicates=duplicates,
            excluded=excluded,
        )

    def _cuts(self, first: Scan, scanned: list[Scanned]) -> list[Cut]:
        params, pieces = self._params, [piece for each in scanned for piece in each.pieces]
        if not (rows := sum(piece.rows for piece in pieces)):
            raise BadInput(f"{redact_uri(params.manifest or 'The manifest')} has no rows")
        if params.format == "files" and rows > limits.PLAIN_FILES:
            raise BadInput(f"The `files` format takes {limits.PLAIN_FILES:,} rows at most; use `webdataset`")
        schema = common_schema(each.arrow_schema for each in scanned)
        # A file's name depends on all the names before it.
        return cuts_of(pieces, schema, params.shard_size, is_listing=first.is_listing, as_one=params.format == "files")

    def _cut(self, cut: Cut) -> _Shards:
        params, blocks = self._params, list[tuple[int, str]]()

        def hashed(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
            first_row = row = cut.first_row
            block = bytearray()
            for table in tables:
                block += url_hashes(table)
                if (row := row + len(table)) - first_row >= scanning.PIECE_ROWS or row == cut.first_row + cut.rows:
                    blocks.append((first_row, self._steps.spill(bytes(block))))
                    first_row, block = row, bytearray()
                yield table

        tables = in_shards(cut.tables(self._scanner.read), params.shard_size)
        if params.format == "files":
            extension = params.resize.format if params.resize else None
            tables = with_file_names(tables, params.shard_size, is_listing=cut.is_listing, extension=extension)
        tables = hashed(tables) if params.dedupe else tables
        if cut.is_packed:
            units, packs = pack(tables, cut.first_row // params.shard_size, self._context, self._steps)
        else:
            units, packs = self._store_units(tables), []
        return _Shards(units=units, packs=packs, url_hashes=blocks)
