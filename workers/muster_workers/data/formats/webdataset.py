"""WebDataset shards: tars whose consecutive members with one key make up a sample."""

import gzip
import io
import json
import re
import tarfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import IO, Any, Literal, NamedTuple, cast

from muster.wire import limits
from muster.wire.redaction import redact_uri
from muster.wire.uris import IMAGE_SUFFIXES
from muster_workers.base.failures import BadInput
from muster_workers.data.archives import gunzip_start
from muster_workers.data.cell_refs import CellRef, Unreadable, gunzipped
from muster_workers.data.folders import small_json
from muster_workers.data.formats.base import Location, Part, ReadOptions
from muster_workers.data.inputs import Inputs, file_name
from muster_workers.data.layouts import data_files, layout_of_split
from muster_workers.data.records import Record, Source
from muster_workers.data.schemes.registry import scheme_for
from muster_workers.data.splits import chosen_split
from muster_workers.data.text import decoded

_STATS = "_stats.json"
_NUMBERED_SHARD = re.compile(r"\d+\.tar")
_INLINE_BYTES = 2**16
_INLINE_JSON_BYTES = 2**20
_TEXTS = ("txt", "text")
_JSON = ("json", "jsn")
_NUMBERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_COLUMN_OF = (
    {"cls": "label"} | dict.fromkeys(_TEXTS, "text") | dict.fromkeys((each[1:] for each in IMAGE_SUFFIXES), "image")
)
_NO_DATA = re.compile(r"(?i)^__MACOSX/|(^|/)(\._[^/]*|\.DS_Store|thumbs\.db|desktop\.ini|readme|licen[cs]e)$")


class Index(NamedTuple):
    samples: list[tuple[str, dict[str, Any]]]
    """Each sample's key and cells."""
    warnings: list[str]


class _Member(NamedTuple):
    key: str
    extension: str
    """Everything after the first dot, in lower case and without `.gz`."""
    content: Any

    @property
    def is_unread_json(self) -> bool:
        return self.extension in _JSON and isinstance(self.content, CellRef)


def find(location: Location) -> Part | None:
    inputs, uri = location.inputs, location.uri
    if location.files is None:
        if not _is_shard(uri):
            return None
        chosen_split((), location.split, uri)
        may_have_stats = _NUMBERED_SHARD.fullmatch(file_name(uri)) and scheme_for(uri).may_probe
        return _Shards(uri, [uri], [], _failed_rows(inputs, _sibling(uri, _STATS)) if may_have_stats else 0)
    files = data_files(location.files)
    if not (tars := [name for name in files if _is_shard(name)]):
        return None
    siblings = {_sibling(name, ending) for name in tars for ending in (_STATS, ".parquet")}
    layout = layout_of_split(tars, {name: files[name] for name in files if name not in siblings}, location)
    stats = (files.get(_sibling(name, _STATS)) for name in layout.read)
    return _Shards(uri, layout.uris, list(layout.others), sum(_failed_rows(inputs, file.uri) for file in stats if file))


class _Shards(Part):
    def __init__(self, uri: str, shards: list[str], left_out: list[str], missing: int) -> None:
        self._uri = uri
        self._left_out = left_out
        self.shards, self.missing, self.lost = shards, missing, missing

    def sources(self, options: ReadOptions) -> Iterator[Source]:
        options.warn_left_out(self._uri, self._left_out)
        for uri in self.shards:
            index = options.index_of(uri)
            options.warnings.extend(index.warnings)
            if index.samples:  # A shard whose every download failed is empty.
                yield TarSource(uri, index)


def _sibling(shard: str, ending: str) -> str:
    return shard.removesuffix(".tar") + ending


def _failed_rows(inputs: Inputs, stats: str) -> int:
    """Return the count of failed rows in the statistics that img2dataset and `download` write beside a shard."""
    with suppress(BadInput, KeyError, TypeError, ValueError):
        counts = small_json(inputs, stats)
        return int(counts["count"] - counts["successes"] - counts.get("filtered", 0))
    return 0


def _is_shard(uri: str) -> bool:
    return file_name(uri).lower().endswith((".tar", ".tar.gz", ".tgz"))


def index_shard(inputs: Inputs, uri: str, encoding: str | None = None) -> Index:
    """Read the headers and the small members, and note where the others lie."""
    name, version = redact_uri(uri), inputs.version(uri)
    with inputs.open(uri) as raw:
        reader = _MemberReader(raw, uri, version, encoding)
        try:
            samples = [list(same) for _, same in groupby(reader.members(), lambda member: member.key)]
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise BadInput(f"{name} is not a whole tar: {error}") from None
    _check_keys(samples, name)
    warnings = _check_extra_members(samples, name)
    if keyless := reader.keyless:
        example = f"{keyless[0]!r:.200}"
        warnings.append(f"Left out {len(keyless):,} member(s) of {name} with no key or extension, such as {example}")
    if unread := [each.key for same in samples for each in same if each.is_unread_json]:
        warnings.append(
            f"The JSON of {len(unread):,} sample(s) of {name}, such as {unread[0]!r:.200}, gives no columns: "
            f"it is malformed, in another `encoding`, or over {_INLINE_JSON_BYTES >> 20} MiB"
        )
    return Index([(members[0].key, _cells(members)) for members in samples], warnings)


class TarSource(Source):
    row_is = "sample"

    def __init__(self, uri: str, index: Index) -> None:
        self._samples = index.samples
        self.name, self.uri = redact_uri(uri), uri
        self.columns = list({column: None for _, cells in index.samples for column in cells})
        self.file_column = "image" if "image" in self.columns else None

    def records(self, positions: Sequence[int]) -> Iterator[Record]:
        wanted = [self.columns[position] for position in positions]
        return (Record(key, list(map(cells.get, wanted))) for key, cells in self._samples)


class _MemberReader:
    def __init__(self, raw: IO[bytes], uri: str, version: str, encoding: str | None) -> None:
        self.keyless: list[str] = []
        """The members that belong to no sample."""
        self._uri = uri
        self._version = version
        self._encoding = encoding
        self._is_gzipped = raw.read(2) == b"\x1f\x8b"
        self._size = raw.seek(0, io.SEEK_END)
        self._inflated_bytes = 0
        raw.seek(0)
        self._file = gunzipped(raw) if self._is_gzipped else _buffered(raw)

    def members(self) -> Iterator[_Member]:
        with tarfile.TarFile(fileobj=self._file) as tar:
            for member in tar:
                self._check_expansion(member.offset_data + member.size)
                path = member.name.removeprefix("./")
                if member.isdir() or _NO_DATA.search(path):
                    continue
                folder, slash, base = path.rpartition("/")
                key, _, extension = base.partition(".")
                if not (key and extension):
                    self.keyless.append(path)
                elif member.type in (tarfile.REGTYPE, tarfile.AREGTYPE) and not member.issparse():
                    plain = extension.lower().removesuffix(".gz")
                    yield _Member(folder + slash + key, plain, self._content(member, plain, plain != extension.lower()))
                else:
                    raise BadInput(
                        f"The member {member.name!r:.200} of {redact_uri(self._uri)} is a link, or no plain file; "
                        "make the shard with `tar --dereference --hard-dereference`"
                    )
            self._check_end(tar.offset)

    def _content(self, member: tarfile.TarInfo, extension: str, is_packed: bool) -> Any:
        """Return a small text, number or JSON value, and a `CellRef` for any other member.

        A damaged member becomes a `CellRef` too, so that it fails only its own sample.
        """
        is_number = extension.rpartition(".")[2] in _NUMBERS
        most = _INLINE_JSON_BYTES if extension in _JSON else _INLINE_BYTES
        if (is_number or extension in _TEXTS or extension in _JSON) and member.size <= most:
            self._file.seek(member.offset_data)
            data = self._file.read(member.size)
            try:
                if is_packed:
                    data = gunzip_start(data, most + 1)
                    self._inflated_bytes += len(data)
                if len(data) <= most:
                    text = decoded(data, self._encoding)
                    return json.loads(text) if extension in _JSON else text.strip() if is_number else text
            except (ValueError, RecursionError, Unreadable) as error:
                if extension == "cls":
                    raise BadInput(f"Cannot read {member.name!r:.200} of {redact_uri(self._uri)}: {error}") from None
        packing: Literal["both", "content"] = "both" if self._is_gzipped else "content"
        return CellRef(
            self._uri, self._version, member.size, member.offset_data, packing if is_packed else self._is_gzipped
        )

    def _check_expansion(self, offset: int) -> None:
        if limits.expands_too_far(self._size, offset + self._inflated_bytes):
            raise BadInput(f"{redact_uri(self._uri)} {limits.EXPANSION_LIMIT}")

    def _check_end(self, offset: int) -> None:
        """Check the end-of-archive marker.

        tarfile takes a shard that is cut or damaged at a header for a shorter one, and ignores what follows the end.
        """
        self._file.seek(offset)
        if self._file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it is cut short or damaged")
        while padding := self._file.read(2**20):
            self._check_expansion(self._file.tell())
            if padding.strip(b"\0"):
                raise tarfile.ReadError("more follows its end; join tars with `tar --concatenate`, not with `cat`")


def _buffered(raw: IO[bytes]) -> IO[bytes]:
    return cast(IO[bytes], io.BufferedReader(raw, 2**20)) if isinstance(raw, io.RawIOBase) else raw


def _check_keys(samples: Sequence[list[_Member]], name: str) -> None:
    seen = set[str]()
    for members in samples:
        key = members[0].key
        if key in seen:
            raise BadInput(
                f"In {name} the files with the key {key!r:.200} do not follow each other; "
                "give each sample a key of its own, and make the shard with `tar --sort=name`"
            )
        seen.add(key)
        if len({member.extension for member in members}) < len(members):
            [(extension, count)] = Counter(member.extension for member in members).most_common(1)
            raise BadInput(
                f"{name} has {count} members called {f'{key}.{extension}'!r:.200}; give each sample a key of its own"
            )


def _check_extra_members(samples: Sequence[list[_Member]], name: str) -> list[str]:
    """Refuse samples that dots in their names have merged, and return a warning of other second images or texts.

    A member that every sample has, such as `KEY.mask.png`, is meant as a column.
    """
    counts = Counter(member.extension for members in samples for member in members)
    extra = []
    for members in samples:
        kinds = [_kind(member.extension) for member in members]
        if len(set(kinds)) == len(kinds) or all(counts[member.extension] == len(samples) > 1 for member in members):
            continue
        by_stem = defaultdict[str, set[str]](set)
        for member, kind in zip(members, kinds, strict=True):
            by_stem[member.extension.rpartition(".")[0]].add(kind)
        second = next(member for position, member in enumerate(members) if kinds[position] in kinds[:position])
        extra.append(f"{second.key}.{second.extension}")
        if len(by_stem) > 1 and all(each == set(kinds) for each in by_stem.values()):
            raise BadInput(
                f"In {name}, {extra[-1]!r:.200} and others would be the one sample {second.key!r:.200}, since a key "
                "ends at the first dot; take the other dots out of their names"
            )
    if not extra:
        return []
    return [
        f"{len(extra):,} sample(s) of {name} have a second file of one kind, such as {extra[0]!r:.200}; "
        "it is a column of that sample, and no sample of its own"
    ]


def _kind(extension: str) -> str:
    last = extension.rpartition(".")[2]
    return _COLUMN_OF.get(last, last)


def _cells(members: Iterable[_Member]) -> dict[str, Any]:
    """Return a sample's cells: one for each member's extension, and one for each field of `KEY.json`."""
    fields, own = dict[str, Any](), dict[str, Any]()
    for _, extension, content in members:
        if extension in _JSON and isinstance(content, dict):
            fields |= content
        else:
            column = _COLUMN_OF.get(extension, extension)
            own[extension if column in own else column] = content
    return fields | own
