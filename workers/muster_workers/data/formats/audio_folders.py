"""Audio files without a table. A transcript is in LibriSpeech's `.trans.txt`, or in a text file of the clip's name."""

import posixpath
from collections.abc import Iterable
from typing import Any

from muster.wire.redaction import redact_uri
from muster.wire.uris import AUDIO_SUFFIXES
from muster_workers.data.cell_refs import file_ref
from muster_workers.data.folders import suffix_of
from muster_workers.data.formats.base import Files, Location, Part, ReadOptions
from muster_workers.data.formats.registry import TABLE_SUFFIXES
from muster_workers.data.inputs import file_name
from muster_workers.data.records import ListedRows, Source
from muster_workers.data.splits import METADATA, chosen_split, split_in
from muster_workers.data.text import TextFile

_LISTS = ".trans.txt"
_BESIDE = (".txt", ".lab")


def find(location: Location) -> Part | None:
    if not location.of_audio:
        return None
    files = {file_name(location.uri): file_ref(location.uri)} if location.files is None else location.files
    clips = [name for name in files if name.lower().endswith(AUDIO_SUFFIXES)]
    if not clips or any(posixpath.basename(name) in METADATA for name in files):
        return None
    has_texts = any(name.endswith(_LISTS) for name in files) or any(_beside(name, files) for name in clips)
    tables = {_stem(name) for name in files if "/" not in name and suffix_of(name) in TABLE_SUFFIXES}
    if not has_texts and tables.difference(map(_stem, clips)):  # A clip's own JSON is no table.
        return None
    # A split is a folder's whole name, since LibriSpeech has `test-clean` and `test-other`.
    splits = {name: next(filter(split_in, name.split("/")[:-1]), None) for name in clips}
    chosen = chosen_split(filter(None, splits.values()), location.split, location.uri)
    return _AudioFolder(location, files, [name for name in clips if chosen in (None, splits[name])])


class _AudioFolder(Part):
    def __init__(self, location: Location, files: Files, clips: list[str]) -> None:
        self._location = location
        self._files = files
        self._clips = clips

    def sources(self, options: ReadOptions) -> Iterable[Source]:
        files, listed = self._files, self._listed(options.encoding)
        texts = [_beside(name, files) or listed.get(_stem(name)) for name in self._clips]
        if lost := sorted(listed.keys() - set(map(_stem, self._clips))):
            options.warnings.append(f"{len(lost):,} transcript(s) have no clip, such as that of {lost[0]}")
        has_texts = any(each is not None for each in texts)
        rows = [
            {"audio": files[name]} | ({"text": text} if has_texts else {})
            for name, text in zip(self._clips, texts, strict=True)
        ]
        source = ListedRows(list(zip(self._clips, rows, strict=True)))
        source.name, source.row_is, source.file_column = redact_uri(self._location.uri), "file", "audio"
        return [source]

    def _listed(self, encoding: str | None) -> dict[str, str]:
        """Return the lists' transcripts, by their clips' paths without the suffix."""
        folders, found = set(map(posixpath.dirname, self._clips)), {}
        for name, file in self._files.items():
            if name.endswith(_LISTS) and (folder := posixpath.dirname(name)) in folders:
                for line in TextFile(self._location.inputs.file(file.uri), redact_uri(file.uri), encoding).lines():
                    if not line.isspace():
                        clip, *text = line.split(maxsplit=1)
                        found[posixpath.join(folder, clip)] = "".join(text).strip()
        return found


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def _beside(clip: str, files: Files) -> Any:
    return next(filter(None, (files.get(_stem(clip) + suffix) for suffix in _BESIDE)), None)
