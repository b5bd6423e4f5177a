"""Text files as people save them: in any common encoding, with any line ending, gzipped or not."""

import codecs
import gzip
import io
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, cast

from muster_workers.data.archives import gunzip, is_gzipped
from muster_workers.failures import BadInput

_LONGEST_LINE = 2**24
_NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\xa1-\xff]{5}")
_NOT_TEXT = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
}


class Empty(BadInput):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is empty")


class TextFile:
    def __init__(self, path: Path, name: str) -> None:
        """`name` is what messages call the file."""
        self.name = name
        self.suffix = PurePosixPath(path.name.lower().removesuffix(".gz")).suffix
        self.is_damaged = False
        """Some of its lines are not UTF-8, though others are. A reader must pass each row through `fault_in`."""
        self._path = path
        try:
            if is_gzipped(path):
                deque(gunzip(path, name), maxlen=0)  # which refuses a bomb
            self._encoding = self._find_encoding()
        except OSError as error:
            raise BadInput(f"Cannot read {name}: {error}") from None

    def lines(self) -> Iterator[str]:
        """Each line, ending in a line feed whatever ended it in the file."""
        with io.TextIOWrapper(self._open(), self._encoding, errors="muster-mark") as text:
            while line := text.readline(_LONGEST_LINE):
                if len(line) == _LONGEST_LINE:
                    raise BadInput(f"{self.name} has a line of over {_LONGEST_LINE:,} characters")
                # Joining files leaves byte order marks inside, and DOS tools end a file with Ctrl-Z.
                yield line.lstrip("\ufeff").rstrip("\n\x1a") + "\n"

    def fault_in(self, text: str, place: str) -> str:
        is_cut = self.is_damaged and _MARK in text
        return f"{place.capitalize()} of {self.name} is not valid UTF-8; save it as UTF-8" if is_cut else ""

    def pieces(self) -> Iterator[str]:
        """The text without regard to lines, of which it may have just one."""
        with io.TextIOWrapper(self._open(), self._encoding, errors="muster-mark") as text:
            piece = text.read(2**20).lstrip("\ufeff")
            while piece:
                yield piece
                piece = text.read(2**20)

    def _open(self) -> IO[bytes]:
        return cast(IO[bytes], gzip.open(self._path)) if is_gzipped(self._path) else self._path.open("rb")

    def _find_encoding(self) -> str:
        with self._open() as file:
            head = file.read(4096)
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise BadInput(f"{self.name} is {what}; save it as CSV")
        wide = _wide_encoding(head)
        if wide is None and b"\0" in head:
            raise BadInput(f"{self.name} is not a text file")
        encoding = wide or "utf-8"
        bad_line, saw_multibyte = self._scan(encoding)
        if bad_line is None:
            return encoding
        # Reading a damaged UTF-8 file as Windows-1252 would garble its good lines without a word.
        if not wide and saw_multibyte:
            self.is_damaged = True
            return encoding
        if not wide and self._is_western():
            return "cp1252"
        raise BadInput(f"Line {bad_line} of {self.name} is not valid {encoding.upper()}; save it as UTF-8")

    def _is_western(self) -> bool:
        """Other scripts' code pages decode as Windows-1252 too, but as whole words of accented letters."""
        with self._open() as file:
            return not any(map(_NOT_WESTERN.search, iter(lambda: file.read(2**20), b"")))

    def _scan(self, encoding: str) -> tuple[int | None, bool]:
        """The first line that does not decode, and whether any line that does holds more than ASCII."""
        bad_line, saw_multibyte = None, False
        with io.TextIOWrapper(self._open(), encoding, errors="muster-mark") as text:
            for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1):
                if _MARK in line:
                    bad_line = bad_line or number
                elif not line.isascii():
                    saw_multibyte = True
        return bad_line, saw_multibyte


_MARK = "\udcff"  # half a surrogate pair, which no valid text holds
codecs.register_error("muster-mark", lambda error: (_MARK, cast(UnicodeDecodeError, error).end))


def _wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) <= len(head) / 100:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None
