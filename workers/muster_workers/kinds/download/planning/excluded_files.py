"""Finds every file that a dataset in `exclude` holds or names. Where in doubt, it takes a file too many."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from muster.wire.redaction import redact_uri
from muster.wire.uris import AUDIO_SUFFIXES
from muster_workers.base.failures import BadInput
from muster_workers.data import whole_rows
from muster_workers.data.cell_refs import CellRef, file_ref
from muster_workers.data.folders import expanded, files_under, is_data, suffix_of
from muster_workers.data.formats.delimited import Column
from muster_workers.data.formats.registry import TABLE_SUFFIXES
from muster_workers.data.inputs import Inputs
from muster_workers.data.records import Source
from muster_workers.data.schemes.registry import beside
from muster_workers.interfaces.listing import path_in

File = tuple[str, Any]
"""What messages call a sample, and a `CellRef` or a `data:` URI."""

_PATHS = ("image", "img", "audio", "video", "path", "image_path", "file", "filename", "file_name")
_URLS = ("url", "image_url", "uri", "link")
HEADER = Column("data", None, (*_PATHS, *_URLS, "image_id"))
"""By this a table's header is known, and COCO's JSON."""

_BYTES = re.compile(r"\b(large_)?binary(_view)?\b(?!:)")
_CONTAINERS = (".tar", ".tgz", ".parquet", ".arrow", ".arrows", ".feather")


def listed_files(uri: str, inputs: Inputs) -> dict[str, CellRef]:
    """Return the files under a folder or a brace pattern of folders, by what messages call them."""
    folders = ((each, files_under(inputs, inputs.archive_as_folder(each)) or {}) for each in expanded(uri))
    return {f"{name} in {redact_uri(each)}": files[name] for each, files in folders for name in files if is_data(name)}


def are_samples(files: dict[str, CellRef]) -> bool:
    """Return whether the files are mostly samples themselves, and none of them holds samples."""
    suffixes = [suffix_of(file.uri) for file in files.values()]
    return set(suffixes).isdisjoint(_CONTAINERS) and 2 * sum(each in TABLE_SUFFIXES for each in suffixes) < len(
        suffixes
    )


def has_audio(files: dict[str, CellRef]) -> bool:
    return any(suffix_of(file.uri) in AUDIO_SUFFIXES for file in files.values())


def files_of(source: Source, inputs: Inputs) -> Iterator[File]:
    """Yield the files that a table holds or names, a column at a time, since that reads a Parquet file fastest."""
    for position in _file_columns(source, inputs):
        for record in source.records([position]):
            if record.fault:
                raise BadInput(record.fault)
            for cell in filter(None, record.cells[0] if isinstance(record.cells[0], list) else record.cells):
                path = path_in(cell)
                yield f"{record.name} of {source.name}", file_ref(beside(source.uri, path)) if path else cell


def _file_columns(source: Source, inputs: Inputs) -> list[int]:
    """Return the columns of bytes and of paths that exist. Only without those does a column count for its name."""
    columns = source.columns
    if source.file_column:
        return [columns.index(source.file_column)]
    cells = islice(source.small_cells(range(len(columns))), whole_rows.ROWS_INSPECTED)
    of_paths = whole_rows.file_columns((dict(zip(columns, row, strict=False)) for row in cells), source, inputs)
    sure = [at for at, name in enumerate(columns) if name in of_paths or _BYTES.search(str(source.type_of(at)))]
    if found := sure or Column("data", None, _PATHS).matches(columns) or Column("data", None, _URLS).matches(columns):
        return found
    raise BadInput(
        f"{source.name}, in `exclude`, has no column of files, such as `image`, `path` or `url`; "
        f"its columns are {', '.join(columns):.300}"
    )
