"""The interfaces of a file format, which `registry.py` lists, and of a folder format, which `datasets.py` lists."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from muster.wire.base import Document
from muster.wire.redaction import redact_uri
from muster_workers.data.archives import gunzip, is_gzipped
from muster_workers.data.cell_refs import CellRef
from muster_workers.data.formats.json_object import first_object
from muster_workers.data.inputs import Inputs
from muster_workers.data.records import Source
from muster_workers.data.text import TextFile

if TYPE_CHECKING:
    from muster_workers.data.formats.delimited import Column
    from muster_workers.data.formats.webdataset import Index

Files = Mapping[str, CellRef]
"""The files of a folder, by their paths within it."""

_HEAD_BYTES = 1024


@dataclass(frozen=True)
class DataFile:
    """A file to read rows from, with the job's options. Using `head` or `text` copies a remote file to the node."""

    inputs: Inputs
    uri: str
    needed: Sequence["Column"] = ()
    """The columns that the job needs, which help to find a header."""
    encoding: str | None = None
    document: Document | None = None
    """How to cut plain text into rows, or None if the job cannot use plain text."""

    @cached_property
    def head(self) -> bytes:
        """The file's first bytes, after gzip is undone."""
        path = self.inputs.file(self.uri)
        if is_gzipped(path):
            return next(gunzip(path, redact_uri(self.uri)), b"")[:_HEAD_BYTES]
        with path.open("rb") as file:
            return file.read(_HEAD_BYTES)

    @cached_property
    def text(self) -> TextFile:
        """The file as text. This raises `BadInput` for a known binary format, such as a zip."""
        return TextFile(self.inputs.file(self.uri), redact_uri(self.uri), self.encoding)

    def is_asked_for(self, column: str) -> bool:
        """Return whether the job looks for a column of this name. A field's own format serves only such a job."""
        return any(column in each.usual_names for each in self.needed)

    @cached_property
    def json_object(self) -> dict[str, Any]:
        """The object that a `.json` file starts with, or an empty one."""
        return first_object(self.text) if self.text.suffix == ".json" else {}


@dataclass(frozen=True)
class FileFormat:
    """A format in which one file holds rows."""

    suffixes: tuple[str, ...]
    """The suffixes by which its files are picked from a folder."""
    matches: Callable[[DataFile], bool]
    open: Callable[[DataFile], Source]
    holds_manifests: bool = True
    """Whether `download` takes a folder of such files for manifests. A single file can always be one."""


@dataclass(frozen=True)
class Location:
    """One URI of a dataset, with the job's options."""

    inputs: Inputs
    uri: str
    files: Files | None
    """The files under the URI, or None if it is not a folder."""
    of_images: bool
    split: str | None
    of_audio: bool = False
    is_one_split: bool = False
    """Whether its tables or shards are known to be one split, whatever their names say."""


@dataclass(frozen=True)
class ReadOptions:
    """What a `Part` needs in order to open its sources."""

    open_table: Callable[[str], Source]
    """Opens the file at a URI in whichever `FileFormat` it has."""
    index_of: Callable[[str], "Index"]
    document: Document | None
    encoding: str | None
    warnings: list[str]
    """The dataset's warnings, to which a part may add."""

    def warn_left_out(self, folder: str, names: Sequence[str]) -> None:
        if names:
            self.warnings.append(f"Left out {len(names):,} other file(s) of {redact_uri(folder)}, such as {names[0]}")


class Part(ABC):
    """The data at one `Location`, once its format is known."""

    tables = 0
    """How many files it reads as tables."""
    has_several_tables = False
    """Set by a part that finds out only in `sources` that it reads its files as tables."""
    shards: Sequence[str] = ()
    """The URIs that `sources` will pass to `index_of`."""
    missing = 0
    """The rows that the download behind it failed to get, if its sources will not count them."""
    lost = 0
    """All rows that the download behind it failed to get."""
    is_ordered_by_label = False

    @abstractmethod
    def sources(self, options: ReadOptions) -> Iterable[Source]: ...


FolderFormat = Callable[[Location], Part | None]
"""Returns the data at a location without reading a sample, or None if it is in another format."""
