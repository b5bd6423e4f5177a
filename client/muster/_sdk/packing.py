"""Makes one file, to be uploaded, of a folder or of a table and the files that it names."""

import csv
import gzip
import io
import json
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from muster.errors import MusterError
from muster.wire import limits
from muster.wire.uris import inner_path

_CLIPS = PurePosixPath("clips")  # Common Voice's tables name their files from this folder.
_JSON_TEXT = re.compile(r'"(?:[^"\\]|\\.)*"')


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__pycache__"


def _is_data(path: Path) -> bool:
    return not is_hidden(path.name) or (path.name == ".metadata" and any(path.parent.glob("*.distcp")))


def files_under(folder: Path, is_wanted: Callable[[Path], bool] = _is_data) -> dict[str, Path]:
    """Return the files by their path in the folder. Links are followed."""
    return {file.relative_to(folder).as_posix(): file for file in _walk(folder, is_wanted, ())}


def files_named_in(table: Path, suffixes: tuple[str, ...], encoding: str | None = None) -> dict[str, Path]:
    """Return the files with those endings that the table names.

    They must lie under the table's folder, since a stranger's table must not send other files away.
    """
    found: dict[str, Path] = {}
    for cell in _possible_cells(table, encoding):
        path = inner_path(cell.strip())
        places = (path, _CLIPS / path) if path and path.name.lower().endswith(suffixes) else ()
        found |= {str(each): table.parent / each for each in places if os.path.isfile(table.parent / each)}  # noqa: PTH113
    return found


def shards_named_in(index: Path) -> dict[str, Path]:
    """Return the shards that lie beside a checkpoint's index, or none for any other file."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        if index.name.endswith(".index.json"):
            names = set(json.loads(index.read_bytes())["weight_map"].values())
            shards = (file for file in index.parent.iterdir() if file.suffix in (".safetensors", ".bin"))
            return {file.name: file for file in shards if file.name in names}
    return {}


def pack(files: Mapping[str, Path], target: Path, origin: Path) -> None:
    """Write the files as a zip. The same files give the same bytes, so sending them again costs nothing."""
    size = sum(file.stat().st_size for file in files.values())
    if size > limits.UPLOAD_BYTES or len(files) > limits.ARCHIVE_MEMBERS:
        raise MusterError(
            f"{origin} is over an upload's limit of {limits.UPLOAD_BYTES >> 30} GiB in "
            f"{limits.ARCHIVE_MEMBERS:,} files. If the cluster has it too, write {origin.as_uri()}"
        )
    members = {name.encode(errors="replace").decode(): file for name, file in sorted(files.items())}
    if len(members) < len(files):
        raise MusterError(f"Some names in {origin} are not UTF-8, and would be the same in an upload; rename them")
    with zipfile.ZipFile(target, "w") as archive:
        for name, file in members.items():
            member = zipfile.ZipInfo(name)
            member.file_size = file.stat().st_size
            with file.open("rb") as source, archive.open(member, "w") as sink:
                shutil.copyfileobj(source, sink, 2**20)


def _walk(folder: Path, is_wanted: Callable[[Path], bool], above: tuple[Path, ...]) -> Iterator[Path]:
    if folder.resolve() in above:  # a link back to a parent
        return
    for entry in filter(is_wanted, folder.iterdir()):
        if entry.is_dir():
            yield from _walk(entry, is_wanted, (*above, folder.resolve()))
        elif entry.is_file():
            yield entry
        elif not entry.exists():
            raise MusterError(f"Cannot upload {entry}: it is a link to {entry.readlink()}, which is missing")


def _possible_cells(table: Path, encoding: str | None) -> Iterator[str]:
    """Yield the table's cells under every separator. A wrong split merely names no file."""
    with table.open("rb") as raw:
        gzipped = raw.read(2) == b"\x1f\x8b"
    with (
        gzip.open(table) if gzipped else table.open("rb") as file,
        suppress(OSError, EOFError, LookupError, zlib.error),
    ):
        head = file.read(4096)
        file.seek(0)
        if head.startswith(b"PAR1") or head[257:262] == b"ustar":
            return
        marked = json.detect_encoding(head)  # which is utf-8 where the file has no byte order mark
        for line in io.TextIOWrapper(file, encoding if encoding and marked == "utf-8" else marked, errors="replace"):
            yield line.strip().strip('"')  # A table may have a single column.
            for quoted in _JSON_TEXT.findall(line):
                with suppress(ValueError):
                    yield json.loads(quoted)
            for separator in filter(line.__contains__, ",\t;|"):
                with suppress(csv.Error):
                    yield from next(csv.reader([line], delimiter=separator, skipinitialspace=True))
