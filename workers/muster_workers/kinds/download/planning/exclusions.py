"""Hashes the files of the datasets in `exclude`."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Literal

from muster.wire.kinds.download import Excluded
from muster.wire.redaction import redact_uri
from muster.wire.tasks import image_classification
from muster.wire.uris import SAMPLE_SUFFIXES
from muster_workers.base.failures import BadInput
from muster_workers.base.iterators import batched
from muster_workers.data import shards
from muster_workers.data.cell_refs import CellReader, CellRef, Unreadable, file_ref
from muster_workers.data.datasets import Dataset
from muster_workers.data.formats.delimited import Column
from muster_workers.data.formats.downloaded import Downloaded, read_columns
from muster_workers.data.formats.webdataset import Index, TarSource, index_shard
from muster_workers.data.inputs import Inputs
from muster_workers.data.records import Source
from muster_workers.data.schemes.registry import beside
from muster_workers.distributed.group_by import HASH
from muster_workers.interfaces.commits import Partial
from muster_workers.interfaces.context import RankContext
from muster_workers.interfaces.listing import path_in
from muster_workers.interfaces.planning_steps import PlanningSteps, Step
from muster_workers.interfaces.samples import as_bytes
from muster_workers.kinds.download import hashes

_FILES_IN_A_STEP = 1000
_FILE_COLUMNS = (
    *("image", "img", "audio", "video"),
    *(suffix[1:] for suffix in SAMPLE_SUFFIXES if suffix not in (".json", ".txt", ".xml")),
    *image_classification.SPEC.roles["input"].names,
)
"""The first of these that a table has holds its files, so an image is taken before the URL that it came from."""

_File = tuple[str, Any]
"""What messages call a sample, and its cell."""


class _Files(Step):
    kind: Literal["tar", "download", "list"]
    place: str
    """The URI of a tar, the URI of a download's table, or the key of a list of `_File`s."""
    dataset: int
    """Its position in `exclude`."""
    version: str = ""


class _Hashed(Partial):
    files: int
    sha256: str


def hash_excluded_files(
    datasets: Sequence[Excluded], context: RankContext, steps: PlanningSteps, warnings: list[str]
) -> list[str]:
    """Store the hashes in arrays, and return the arrays' own hashes on rank 0. Every rank calls this."""
    inputs, leads = context.inputs, context.group.rank == 0
    listed = (_list(each, number, inputs, steps, warnings) for number, each in enumerate(datasets) if leads)
    parts = [part for each in listed for part in each]
    hashed = steps.map(partial(_hash, datasets, inputs, steps), parts, _Hashed, "part of `exclude`")
    with_files = {part.dataset for part, each in zip(parts, hashed, strict=True) if each.files}
    for number, dataset in enumerate(datasets):
        if leads and number not in with_files:
            raise BadInput(f"{redact_uri(dataset.data)}, in `exclude`, has no files, so it would exclude nothing")
    return [each.sha256 for each in hashed]


def _list(given: Excluded, number: int, inputs: Inputs, steps: PlanningSteps, warnings: list[str]) -> Iterator[_Files]:
    choice = given.model_dump(exclude={"data"})
    dataset = Dataset(inputs, given.data, of_images=True, **choice)
    for uri in dataset.shards:
        yield _Files(kind="tar", place=uri, dataset=number, version=inputs.version(uri))
    # Other ranks read the tars, so they count as empty here.
    for source in dataset.sources([Column("data", None, _FILE_COLUMNS)], lambda _: Index([], []), document=None):
        if isinstance(source, Downloaded):
            for entry in source.entries():
                table = source.table_of(entry)
                yield _Files(kind="download", place=table, dataset=number, version=entry.files[-1].sha256)
        else:
            for files in batched(_files_of(source), _FILES_IN_A_STEP):
                yield _Files(kind="list", place=steps.spill(json.dumps(files).encode()), dataset=number)
    warnings += [f"In `exclude`: {warning}" for warning in dataset.warnings]


def _files_of(source: Source) -> Iterator[_File]:
    names = (source.file_column, *_FILE_COLUMNS) if source.file_column else _FILE_COLUMNS
    found = (position for name in names for position in Column("data", name, ()).matches(source.columns))
    if (position := next(found, None)) is None:
        raise BadInput(
            f"{source.name}, in `exclude`, has no column of files, such as `image`, `path` or `url`; "
            f"its columns are {', '.join(source.columns):.300}"
        )
    for record in source.records([position]):
        if record.fault:
            raise BadInput(record.fault)
        if (cell := record.cells[0]) not in (None, ""):
            if isinstance(cell, list):
                raise BadInput(f"{record.name} of {source.name}, in `exclude`, has a list in place of a file")
            path = path_in(cell)
            yield f"{record.name} of {source.name}", file_ref(beside(source.uri, path)) if path else cell


def _hash(datasets: Sequence[Excluded], inputs: Inputs, steps: PlanningSteps, part: _Files) -> _Hashed:
    match part.kind:
        case "download":
            joined = _recorded_hashes(inputs, part.place)
        case "tar":
            index = index_shard(inputs, part.place, datasets[part.dataset].encoding)
            joined = _read_hashes(list(_files_of(TarSource(part.place, index))) if index.samples else [], inputs)
        case "list":
            listed = json.loads(inputs.store.get(part.place))
            files = [(name, CellRef(*cell) if isinstance(cell, list) else cell) for name, cell in listed]
            joined = _read_hashes(files, inputs)
    return _Hashed(files=len(joined) // HASH.itemsize, sha256=steps.keep(joined))


def _recorded_hashes(inputs: Inputs, table: str) -> bytes:
    """Return the hashes of a download's files, and of the originals of those that it resized."""
    rows = read_columns(inputs, table, ["status", "sha256", shards.ORIGINAL_SHA256]).to_pylist()
    stored = (row for row in rows if row.pop("status") == shards.SUCCESS)
    return hashes.from_sha256(sha256 for row in stored for sha256 in row.values() if sha256).tobytes()


def _read_hashes(files: Sequence[_File], inputs: Inputs) -> bytes:
    """Return the files' hashes. One that cannot be read fails the job, since its copy would stay in the dataset."""
    joined = bytearray()
    with closing(CellReader(inputs)) as reader:
        contents = reader.contents([cell for _, cell in files if isinstance(cell, CellRef)])
        for name, cell in files:
            try:
                if isinstance(content := next(contents) if isinstance(cell, CellRef) else cell, Unreadable):
                    raise content
                joined += b"" if content is None else hashes.hash_of(as_bytes(content))
            except Unreadable as error:
                raise BadInput(f"Cannot read {name}, which is in `exclude`: {error}") from None
            inputs.beat()
    return bytes(joined)
