"""What became of a row."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from muster_workers.data import shards
from muster_workers.data.json_types import rows_in
from muster_workers.net.errors import FetchError
from muster_workers.net.sinks import Declined
from muster_workers.storage import Stored

Row = dict[str, Any]

FAULT = "error_message"
"""The column of a manifest's rows that says why one could not be read."""

DUPLICATE_URL = "duplicate_url"
DUPLICATE_CONTENT = "duplicate_content"
EXCLUDED = "excluded"


@dataclass(slots=True)
class Payload:
    size: int
    sha256: str
    extension: str
    chunks: Callable[[], Iterable[bytes]]
    image_columns: Row = field(default_factory=dict)
    """Its sizes, and the original's hash if it was resized."""
    stored: Stored | None = None
    """The stored object, if the file already is an object of its own."""


@dataclass
class Large(Declined):
    """The file is deferred, as a unit of its own that any rank may take."""

    size: int
    """A lower bound on the file's size."""


@dataclass
class Filtered(Exception):
    """The row is left out on purpose."""

    reason: str
    message: str
    columns: Row = field(default_factory=dict)
    """What its record still says. A file's hashes stay, so that a retry can judge it again without fetching it."""


Outcome = Payload | FetchError | Large | Filtered


def duplicate(reason: str, of_key: str, file_columns: Row) -> Filtered:
    what = "URL" if reason == DUPLICATE_URL else "file"
    return Filtered(reason, f"an earlier row has the same {what}", file_columns | {shards.DUPLICATE_OF: of_key})


def parsed_rows(table: pa.Table) -> list[Row]:
    """Return the rows. Parquet can hold what Python cannot, such as text that is not UTF-8, and that is a fault."""
    try:
        return rows_in(table)
    except (ValueError, OverflowError, pa.ArrowException) as error:
        if len(table) > 1:
            return parsed_rows(table[: len(table) // 2]) + parsed_rows(table[len(table) // 2 :])
        return [dict.fromkeys(table.column_names) | {"url": "", FAULT: f"a cell cannot be read ({error})"}]


class Checksums:
    """Verifies the checksums that a row gives for its file. The caller computes the SHA-256."""

    def __init__(self, row: Row) -> None:
        cells = ((algorithm, row.get(algorithm)) for algorithm in ("sha256", "md5"))
        self.expected = {algorithm: text for algorithm, cell in cells if cell and (text := _as_hex(cell))}
        self._md5 = hashlib.md5(usedforsecurity=False) if "md5" in self.expected else None

    def update(self, chunk: bytes) -> None:
        if self._md5:
            self._md5.update(chunk)

    def verify(self, sha256: str) -> None:
        for algorithm, expected in self.expected.items():
            found = self._md5.hexdigest() if self._md5 and algorithm == "md5" else sha256
            if found != expected:
                raise FetchError("checksum", f"the file's {algorithm} is {found}, not the manifest's {expected:.100}")


def _as_hex(cell: Any) -> str:
    if isinstance(cell, bytes):
        return cell.hex() if len(cell) in (16, 32) and not cell.isalnum() else cell.decode(errors="replace").lower()
    return "" if cell != cell else str(cell).strip().lower().rpartition(":")[2]  # pandas writes NaN for none
