"""Works out what a URI holds: a job's dataset, shards, folders of samples, a saved dataset or tables."""

from collections.abc import Callable, Iterator, Sequence

from muster.wire.base import Document
from muster.wire.redaction import redact_uri
from muster.wire.uris import hub_reference
from muster_workers.data.folders import expanded, files_under
from muster_workers.data.formats import audio_folders, downloaded, loose_files, predicted, saved_datasets, webdataset
from muster_workers.data.formats.base import DataFile, FolderFormat, Location, Part, ReadOptions
from muster_workers.data.formats.delimited import Column
from muster_workers.data.formats.registry import open_table
from muster_workers.data.formats.webdataset import Index
from muster_workers.data.hub_splits import narrowed
from muster_workers.data.inputs import Inputs
from muster_workers.data.records import Source

FOLDER_FORMATS: tuple[FolderFormat, ...] = (
    predicted.find,
    downloaded.find,
    saved_datasets.find,
    webdataset.find,
    audio_folders.find,
    loose_files.find,
)
"""The first format that recognises a location reads it. The last one takes any location."""


class Dataset:
    """The data at a URI, or at each URI of a brace pattern. Making one lists the files, and reads no sample."""

    def __init__(
        self,
        inputs: Inputs,
        uri: str,
        *,
        of_images: bool,
        of_audio: bool = False,
        split: str | None = None,
        subset: str | None = None,
        encoding: str | None = None,
        revision: str | None = None,
    ) -> None:
        """`revision` is that of an earlier `Dataset` of the same URI, whose commit is to be read again."""
        self._inputs = inputs
        self._encoding = encoding
        self.warnings: list[str] = []
        """The warnings about the sources that `sources` has yielded so far."""
        on_hub = hub_reference(uri := inputs.pinned(uri, revision))
        self.revision = on_hub.revision if on_hub else None
        """The commit that is read, if the data is on the hub."""
        uris = map(inputs.archive_as_folder, expanded(uri))
        locations = (Location(inputs, each, files_under(inputs, each), of_images, split, of_audio) for each in uris)
        self._parts = [_part_at(narrowed(each, subset, self.warnings)) for each in locations]
        self.shards = [shard for part in self._parts for shard in part.shards]
        """The URIs that `sources` will pass to `index_of`."""
        self.is_ordered_by_label = any(part.is_ordered_by_label for part in self._parts)
        self.missing = sum(part.missing for part in self._parts)
        """The rows that the download behind its shards failed to get."""
        if lost := sum(part.lost for part in self._parts):
            self.warnings.append(
                f"The download behind {redact_uri(uri)} did not get {lost:,} of its rows, so no figure covers them"
            )

    @property
    def has_several_tables(self) -> bool:
        return sum(part.tables for part in self._parts) > 1 or any(part.has_several_tables for part in self._parts)

    def sources(
        self,
        needed: Sequence[Column],
        index_of: Callable[[str], Index],
        *,
        document: Document | None,
        lines: bool = False,
    ) -> Iterator[Source]:
        """Yield the sources of the dataset's rows in order. Each is opened only when its turn comes.

        With `lines`, a file that is not named like a table has a sample on each line, and no header.
        """

        def opened(uri: str) -> Source:
            return open_table(
                DataFile(self._inputs, uri, needed, self._encoding, document or ("line" if lines else None))
            )

        for part in self._parts:
            yield from part.sources(ReadOptions(opened, index_of, document, self._encoding, self.warnings))


def _part_at(location: Location) -> Part:
    return next(part for find in FOLDER_FORMATS if (part := find(location)))
