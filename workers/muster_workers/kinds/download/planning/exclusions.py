"""Hashes the files of the datasets in `exclude`."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Literal

from muster.wire.kinds.download import Excluded
from muster.wire.redaction import redact_uri
from muster_workers.base.failures import BadInput
from muster_workers.base.iterators import batched
from muster_workers.data import shards
from muster_workers.data.cell_refs import CellReader, CellRef, Unreadable
from muster_workers.data.datasets import Dataset
from muster_workers.data.formats.downloaded import Downloaded, read_columns
from muster_workers.data.formats.webdataset import Index, index_shard
from muster_workers.data.inputs import Inputs
from muster_workers.distributed.group_by import HASH
from muster_workers.interfaces.commits import Partial
from muster_workers.interfaces.context import RankContext
from muster_workers.interfaces.planning_steps import PlanningSteps, Step
from muster_workers.interfaces.samples import as_bytes
from muster_workers.kinds.download import hashes
from muster_workers.kinds.download.outcomes import Row
from muster_workers.kinds.download.planning.excluded_files import (
    HEADER,
    File,
    are_samples,
    files_of,
    has_audio,
    listed_files,
)

_FILES_IN_A_STEP = 1000
_SHA256 = re.compile("[0-9a-f]{64}")


class _Files(Step):
    kind: Literal["tar", "download", "list"]
    place: str
    """The URI of a tar, the URI of a download's table, or the key of a list of `File`s."""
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
    if leads:
        print(f"Excluding {sum(each.files for each in hashed):,} file hashes")
    return [each.sha256 for each in hashed]


def _list(given: Excluded, number: int, inputs: Inputs, steps: PlanningSteps, warnings: list[str]) -> Iterator[_Files]:
    def in_lists(files: Iterable[File]) -> Iterator[_Files]:
        for batch in batched(files, _FILES_IN_A_STEP):
            inputs.beat()
            yield _Files(kind="list", place=steps.spill(json.dumps(batch).encode()), dataset=number)

    listed = listed_files(data := inputs.pinned(given.data), inputs)
    if are_samples(listed) and not (given.split or given.subset):
        yield from in_lists(listed.items())
        return
    dataset = Dataset(inputs, data, of_images=True, of_audio=has_audio(listed), **given.model_dump(exclude={"data"}))
    for uri in dataset.shards:
        yield _Files(kind="tar", place=uri, dataset=number, version=inputs.version(uri))
    for source in dataset.sources([HEADER], lambda _: Index([], []), document=None):  # The tars have their steps.
        if not isinstance(source, Downloaded):
            yield from in_lists(files_of(source, inputs))
            continue
        for entry in source.entries():
            table, version = source.table_of(entry), entry.files[-1].sha256
            yield _Files(kind="download", place=table, dataset=number, version=version)
    warnings += [f"In `exclude`: {warning}" for warning in dataset.warnings]


def _hash(datasets: Sequence[Excluded], inputs: Inputs, steps: PlanningSteps, part: _Files) -> _Hashed:
    match part.kind:
        case "download":
            columns = ["status", "sha256", *shards.IMAGE_COLUMNS, shards.ORIGINAL_SHA256]
            rows = read_columns(inputs, part.place, columns).to_pylist()
            stored = [row for row in rows if row["status"] == shards.SUCCESS]
            joined = hashes.from_sha256(row["sha256"] for row in stored).tobytes() + _of_originals(stored, part.place)
        case "tar":
            samples = index_shard(inputs, part.place, datasets[part.dataset].encoding).samples
            cells = ((f"{key} of {redact_uri(part.place)}", cell) for key, row in samples for cell in row.values())
            joined = _read_hashes([(name, cell) for name, cell in cells if isinstance(cell, CellRef)], inputs)
            joined += _of_originals([row for _, row in samples if "payload_name" in row], part.place)
        case "list":
            listed = json.loads(inputs.store.get(part.place))
            files = [(name, CellRef(*cell) if isinstance(cell, list) else cell) for name, cell in listed]
            joined = _read_hashes(files, inputs)
    return _Hashed(files=len(joined) // HASH.itemsize, sha256=steps.keep(joined))


def _of_originals(records: Iterable[Row], place: str) -> bytes:
    """Return the hashes that a download's files had before it resized them."""
    originals = []
    for record in records:
        if _SHA256.fullmatch(sha256 := str(record.get(shards.ORIGINAL_SHA256))):
            originals.append(sha256)
        elif "original_width" in record and record.get("width") != record["original_width"]:
            raise BadInput(
                f"An earlier version of Muster resized the images of {redact_uri(place)}, in `exclude`, and kept no "
                "hash of their originals; download them again, or exclude their manifest"
            )
    return hashes.from_sha256(originals).tobytes()


def _read_hashes(files: Sequence[File], inputs: Inputs) -> bytes:
    """Return the files' hashes. One that cannot be read fails the job, since its copy would stay in the dataset."""
    joined = bytearray()
    with closing(CellReader(inputs)) as reader:
        contents = reader.contents([cell for _, cell in files if isinstance(cell, CellRef)])
        for name, cell in files:
            try:
                found = _files_within(next(contents)) if isinstance(cell, CellRef) else [as_bytes(cell)]
                joined += b"".join(map(hashes.hash_of, found))
            except Unreadable as error:
                raise BadInput(f"Cannot read {name}, which is in `exclude`: {error}") from None
            inputs.beat()
    return bytes(joined)


def _files_within(content: Any) -> list[bytes]:
    """Return the files in a cell, which may be a list of images."""
    if isinstance(content, Unreadable):
        raise content
    parts = content.values() if isinstance(content, dict) else content if isinstance(content, list) else ()
    return [content] if isinstance(content, bytes) else [file for part in parts for file in _files_within(part)]
