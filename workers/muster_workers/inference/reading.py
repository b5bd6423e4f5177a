"""Fetches the bulky cells of a unit's samples."""

from collections.abc import Iterator, Sequence

from muster.wire.uris import scheme_of
from muster_workers.data.cell_refs import CellReader, CellRef
from muster_workers.data.inputs import Inputs
from muster_workers.data.text import decoded
from muster_workers.inference.stored_samples import all_cells, with_cells
from muster_workers.interfaces.samples import Sample


class SampleReader:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._readers: dict[str, CellReader] = {}

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def filled(self, samples: Sequence[Sample]) -> Iterator[Sample]:
        """Yield the samples with each `CellRef` replaced by its content, or by an `Unreadable`."""
        refs: dict[str, list[CellRef]] = {}
        for sample in samples:
            for role, cell in all_cells(sample).items():
                if isinstance(cell, CellRef):
                    refs.setdefault(role, []).append(cell)
        contents = {role: self._reader(role).contents(each) for role, each in refs.items()}
        for sample in samples:
            found = {
                role: next(contents[role]) for role, cell in all_cells(sample).items() if isinstance(cell, CellRef)
            }
            yield with_cells(sample, all_cells(sample) | found) if found else sample

    def _reader(self, role: str) -> CellReader:
        return self._readers.setdefault(role, CellReader(self._inputs))


def names_a_file(sample: Sample) -> bool:
    return any(isinstance(cell, CellRef) for cell in all_cells(sample).values())


def may_change_unseen(sample: Sample) -> bool:
    """Return whether the sample may name a file whose version is not in the plan, by a URL or a Parquet cell."""
    refs = [cell for cell in sample.cells.values() if isinstance(cell, CellRef)]
    unversioned = (ref for ref in refs if ref.size is None and not ref.version)
    return any(ref.column for ref in refs) or any(
        scheme_of(file.uri) in ("hf", "http", "https", "s3") for file in unversioned
    )


def with_texts(sample: Sample, encoding: str | None) -> Sample:
    """Return the sample with each of its files decoded as a text. Raises `Unreadable`."""
    texts = {role: decoded(cell, encoding) for role, cell in sample.cells.items() if isinstance(cell, bytes)}
    return sample._replace(cells=sample.cells | texts) if texts else sample
