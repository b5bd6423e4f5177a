"""Data that no index describes: one table or image, a folder of tables, or a folder with a file for each sample."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal

from muster.wire.redaction import redact_uri
from muster.wire.uris import IMAGE_SUFFIXES
from muster_workers.base.failures import BadInput
from muster_workers.data.cell_refs import file_ref
from muster_workers.data.folders import is_data, suffix_of
from muster_workers.data.formats.base import DataFile, Files, Location, Part, ReadOptions
from muster_workers.data.formats.class_folders import ImageFolders, TextFolders
from muster_workers.data.formats.plain_text import SUFFIX as TEXT_SUFFIX
from muster_workers.data.formats.registry import TABLE_SUFFIXES, open_table
from muster_workers.data.inputs import file_name
from muster_workers.data.layouts import Layout, data_files, layout_of, layout_of_split
from muster_workers.data.named_files import NamedFiles
from muster_workers.data.records import Source
from muster_workers.data.splits import METADATA, Splits, chosen_split, is_in, split_in, splits_of_samples
from muster_workers.data.text import ZIP_MAGIC

# `datasets` leaves what `map` and `filter` computed beside the data.
_CACHE_FILE = re.compile(r"(^|/)cache-[0-9a-f]{16}\w*\.arrow$")

_Kind = Literal["tables", "images", "texts"]


def find(location: Location) -> Part:
    """Return the data at any location, or raise `BadInput` if it holds none."""
    files = location.files
    if files is None:
        if not (location.of_images and suffix_of(name := file_name(location.uri)) in IMAGE_SUFFIXES):
            return _SingleTable(location)
        files = {name: file_ref(location.uri)}
    kind, layout = _layout_in(location, data_files(files))
    if kind == "texts":
        return TextFolders(location.uri, layout, of_images=location.of_images)
    return Tables(location.uri, layout) if kind == "tables" else ImageFolders(location.uri, layout)


class _SingleTable(Part):
    tables = 1

    def __init__(self, location: Location) -> None:
        self._uri = location.uri
        file = DataFile(location.inputs, location.uri)
        if location.split and suffix_of(file.uri) in ("", ".zip") and file.head.startswith(ZIP_MAGIC):
            open_table(file)  # This refuses the zip, which may well hold the split, for being a zip.
        chosen_split((), location.split, location.uri)

    def sources(self, options: ReadOptions) -> Iterable[Source]:
        return [options.open_table(self._uri)]


class Tables(Part):
    def __init__(self, uri: str, layout: Layout) -> None:
        self._uri = uri
        self._layout = layout
        self.tables = len(layout.read)

    def sources(self, options: ReadOptions) -> Iterable[Source]:
        named, uris = NamedFiles(self._layout.others, self._layout.outside), self._layout.uris
        options.warn_left_out(self._uri, named.unnamed_by(map(options.open_table, uris)))
        return map(named.within_split, map(options.open_table, uris))


def _layout_in(location: Location, files: Files) -> tuple[_Kind, Layout]:
    uri, of_images, split = location.uri, location.of_images, location.split
    splits, paths = splits_of_samples(samples := _samples_among(files, of_images))
    chosen = chosen_split(splits.values(), split, uri) if splits else None
    if chosen is None and len(splits) == len(samples) > 0:
        chosen = splits[samples[0]]
    if chosen:
        return _within_split(uri, files, splits, paths, chosen, of_images)
    kind, names = _choose_files(uri, {name: name for name in files}, of_images)
    if kind == "tables":
        return kind, layout_of_split(names, files, location)
    chosen_split((), split, uri)
    return kind, layout_of(names, files)


def _samples_among(files: Files, of_images: bool) -> list[str]:
    """Return the files in subfolders, if the folder keeps a file for each sample."""
    suffixes = Counter(map(suffix_of, files))
    holds_media = not suffixes.keys().isdisjoint(IMAGE_SUFFIXES) or any(
        posixpath.basename(name) in METADATA for name in files
    )
    holds_texts = _commonest_format(suffixes) == TEXT_SUFFIX and _are_in_classes(files, of_images)
    return [name for name in files if "/" in name] if holds_texts or (of_images and holds_media) else []


def _within_split(
    uri: str, files: Files, splits: Splits, paths: Mapping[str, str], chosen: str, of_images: bool
) -> tuple[_Kind, Layout]:
    """Return the layout of the chosen split's folder.

    A table at the top may describe the split's files too, unless it is named after another split.
    """
    at_top = [name for name in files if "/" not in name and suffix_of(name) in TABLE_SUFFIXES]
    splits = splits | {name: chosen if is_in(name, chosen) else "" for name in at_top}
    within = {name: paths.get(name, name) for name in files if splits.get(name) == chosen}
    kind, names = _choose_files(uri, {name: path for name, path in within.items() if is_data(path)}, of_images)
    counted = {
        name: file for name, file in files.items() if name not in splits or (name in within and is_data(within[name]))
    }
    outside = {name: file for name, file in files.items() if name not in within}
    return kind, layout_of(names, counted)._replace(outside=outside, paths=paths)


def _choose_files(uri: str, paths: Mapping[str, str], of_images: bool) -> tuple[_Kind, list[str]]:
    """Return which files hold the samples, judging by their `paths` within the folder of their split."""
    for metadata in METADATA:
        if described := [name for name, path in paths.items() if path == metadata]:
            return "tables", [name for name in described if "/" in name] or described
    suffixes = Counter(map(suffix_of, paths))
    holds_images = not suffixes.keys().isdisjoint(IMAGE_SUFFIXES)
    tables = [name for name, path in paths.items() if "/" not in path and suffix_of(path) in TABLE_SUFFIXES]
    folders = {path.partition("/")[0] for path in paths.values() if "/" in path}
    if holds_images and tables and (len(folders) < 2 or all(map(split_in, folders))):
        # With no classes among its folders, a table must hold the labels.
        if len(tables) == 1:
            return "tables", tables
        if by_split := [name for name in tables if split_in(posixpath.basename(name))]:
            return "tables", by_split
    if of_images and holds_images:
        return "images", [name for name in paths if suffix_of(name) in IMAGE_SUFFIXES]
    if not (suffix := _commonest_format(suffixes)):
        raise BadInput(f"{redact_uri(uri)} holds no shards, tables, texts or images that this task can read")
    names = [name for name in paths if suffix_of(name) == suffix and not _CACHE_FILE.search(name)]
    return "texts" if suffix == TEXT_SUFFIX and _are_in_classes(paths.values(), of_images) else "tables", names


def _are_in_classes(paths: Iterable[str], of_images: bool) -> bool:
    """Return whether the texts lie in class folders.

    A few lists may lie above those folders, unless a custom task is to get their lines.
    """
    nested = Counter("/" in path for path in paths if suffix_of(path) == TEXT_SUFFIX)
    return not nested[False] or (not of_images and nested[True] > nested[False])


def _commonest_format(suffixes: Counter[str]) -> str | None:
    return next((suffix for suffix, _ in suffixes.most_common() if suffix in (*TABLE_SUFFIXES, TEXT_SUFFIX)), None)
