"""Reads users' text files. A byte order mark decides the encoding, else the job's `encoding`, else it is UTF-8."""

import codecs
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path, PurePosixPath

import webencodings

from muster_workers.base.failures import BadInput
from muster_workers.data.archives import gunzip, is_gzipped
from muster_workers.data.cell_refs import Unreadable

LONGEST_CELL = 2**24
"""The most characters in a cell. A line, a paragraph or a file that is one document has the same limit."""
ZIP_MAGIC = b"PK\x03\x04"

_PIECE_BYTES = 2**20
_LINE_END = re.compile(r"\r{0,2}\n|\r")
_IN_QUOTES = re.compile(r'"[^"]*"')
_NOT_TEXT = {
    ZIP_MAGIC: "an Excel workbook or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"PAR1": "a Parquet file; save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    b"\xfd7zXZ\0": "compressed with xz; unpack it, or use gzip",
}


class Empty(BadInput):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is empty")


class NotText(BadInput):
    """A line does not decode, or holds a NUL."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"{cause}; {advice}")
        self.cause = cause


class TextFile:
    """A file, gzipped or not, whose line ends all read as LF."""

    def __init__(self, path: Path, name: str, encoding: str | None = None) -> None:
        """`name` is what messages call the file."""
        self.name = name
        self.suffix = PurePosixPath(path.name.lower().removesuffix(".gz")).suffix
        self._path = path
        self._encoding = encoding
        head = next(chunks := self._chunks(), b"")
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise BadInput(f"{name} is {what}")
        if is_gzipped(path):
            deque(chunks, maxlen=0)  # This refuses a bomb before its lines are parsed.

    def pieces(self) -> Iterator[str]:
        """Yield the text in pieces, which may end within a line."""
        return _text_of(self._chunks(), self._encoding, self.name, _LineEnds())

    def lines(self, *, keep_stray_crlf: bool = False) -> Iterator[str]:
        """Yield each line with a line feed at its end, the last one too.

        `keep_stray_crlf` leaves CR LF as it is in a file whose first line ends in LF alone, since a cell may hold it.
        """
        pieces = _text_of(self._chunks(), self._encoding, self.name, _LineEnds(keep_stray_crlf))
        return chain.from_iterable(io.StringIO(block, newline="\n") for block in self._whole_lines(pieces))

    def _whole_lines(self, pieces: Iterable[str]) -> Iterator[str]:
        rest = ""
        for piece in pieces:
            if len(rest) + len(piece.partition("\n")[0]) >= LONGEST_CELL:
                raise BadInput(f"{self.name} has a line of over {LONGEST_CELL:,} characters")
            # Joining files leaves byte order marks at the start of lines.
            block, end, rest = (rest + piece).lstrip("\ufeff").replace("\n\ufeff", "\n").rpartition("\n")
            yield (block + end).replace("\x1a\n", "\n")  # DOS tools end a file with Ctrl-Z.
        if last := rest.rstrip("\x1a"):
            yield last + "\n"

    def _chunks(self) -> Iterator[bytes]:
        try:
            if is_gzipped(self._path):
                yield from gunzip(self._path, self.name)
            else:
                with self._path.open("rb") as file:
                    yield from iter(lambda: file.read(_PIECE_BYTES), b"")
        except OSError as error:
            raise BadInput(f"Cannot read {self.name}: {error}") from None


def decoded(data: bytes, encoding: str | None) -> str:
    """Return the text of one sample's own file, read as a `TextFile` is. Raise `Unreadable` if it is no text."""
    try:
        return "".join(_text_of([data], encoding, "its file", _LineEnds()))
    except NotText as error:
        raise Unreadable(str(error).replace("Line", "line", 1)) from None


def _text_of(chunks: Iterable[bytes], encoding: str | None, name: str, ends: "_LineEnds") -> Iterator[str]:
    codec, line = codecs.lookup(encoding or "utf-8"), 1
    try:
        for piece in ends.as_line_feeds(_decode(chunks, codec)):
            if (nul := piece.find("\0")) >= 0:
                line += piece.count("\n", 0, nul)
                raise NotText(
                    f"Line {line} of {name} holds a NUL character",
                    "remove it, or if the file is in UTF-16 or UTF-32, pass `encoding`, such as utf-16-le or utf-32",
                )
            line += piece.count("\n")
            yield piece
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += ends.count_in(error.object[: error.start].decode(_codec_of(error), "replace"))
        example = f"{codec.name}-le" if codec.name in ("utf-16", "utf-32") else "cp1252 or cp1250"
        raise NotText(
            f"Line {line} of {name} is not valid {(encoding or 'utf-8').upper()}",
            f"pass the file's `encoding`, such as {example}, or save it as UTF-8",
        ) from None


def _decode(chunks: Iterable[bytes], codec: codecs.CodecInfo) -> Iterator[str]:
    if codec.name.startswith("utf-32"):  # The web has no UTF-32, and webencodings takes its mark for UTF-16's.
        return (piece.removeprefix("\ufeff") for piece in codecs.iterdecode(chunks, codec.name))
    pieces: Iterator[str] = webencodings.iter_decode(chunks, webencodings.Encoding(codec.name, codec), "strict")[0]
    return pieces


def _codec_of(error: UnicodeDecodeError) -> str:
    """Return a codec that finds the line ends in the bytes before the error."""
    return error.encoding if error.encoding.startswith("utf") else "latin-1"


class _LineEnds:
    """Turns a file's line ends into LF. A bare CR is one only where the file's lines end so, and is text elsewhere."""

    def __init__(self, keep_stray_crlf: bool = False) -> None:
        self._keep_stray_crlf = keep_stray_crlf
        self._line_end: str | None = None
        self._pending = ""

    def as_line_feeds(self, pieces: Iterable[str]) -> Iterator[str]:
        for piece in pieces:
            text = self._pending + piece
            cut = max(len(text.rstrip("\r")), len(text) - 2)  # The next piece may start with their LF.
            self._pending = text[cut:]
            yield self._converted(text[:cut])
        yield self._converted(self._pending)

    def count_in(self, piece: str) -> int:
        return self._converted(self._pending + piece).count("\n")

    def _converted(self, text: str) -> str:
        self._line_end = self._line_end or _usual_line_end(text)
        if "\r" not in text or (self._keep_stray_crlf and self._line_end == "\n"):
            return text
        # Python's csv module writes CR CR LF to a file that was opened as text on Windows.
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n")
        return text.replace("\r", "\n") if self._line_end == "\r" else text


def _usual_line_end(start: str) -> str | None:
    """Return the file's line end, which is the first. A bare CR counts only if CRs outnumber unquoted LFs."""
    # Most JSON files are one line, and `in` scans those far faster than the pattern does.
    if not (first := ("\n" in start or "\r" in start) and _LINE_END.search(start)):
        return None
    if first[0] != "\r":
        return first[0]
    unquoted = _IN_QUOTES.sub("", start).replace("\r\n", "\n")
    return "\r" if unquoted.count("\r") > unquoted.removesuffix("\n").count("\n") else "\r\n"
