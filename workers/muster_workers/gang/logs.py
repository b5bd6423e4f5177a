"""A rank's output. It goes to a file on the node, so that it outlives a rank that crashes."""

import os
import re
import sys
from pathlib import Path

_LINE_END = re.compile(r"\r\n|[\n\r\x0b\x0c\x1c-\x1e\x85\u2028\u2029]")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0e-\x1b\x1f\x7f]")


class Capture:
    """Redirects by descriptor, which catches C++ and child processes too."""

    def __init__(self, path: str) -> None:
        flush()
        self._saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        with Path(path).open("ab") as file:
            for descriptor in self._saved:
                os.dup2(file.fileno(), descriptor)

    def close(self) -> None:
        flush()
        for descriptor, saved in self._saved.items():
            os.dup2(saved, descriptor)
            os.close(saved)


class LogReader:
    """The scheduler's place in one rank's file. It turns the bytes that arrive into whole lines."""

    def __init__(self, path: str, limit_bytes: int) -> None:
        self.path = path
        self._limit_bytes = limit_bytes
        self._offset = 0
        self._unfinished = b""

    def wanted(self) -> tuple[str, int, int]:
        """The arguments for `read_log` that give what has not been seen."""
        return self.path, self._offset, self._limit_bytes - self._offset

    def feed(self, data: bytes, *, last: bool = False) -> str:
        self._offset += len(data)
        pending = self._unfinished + data
        if data and self._offset >= self._limit_bytes:
            pending += f"\nmuster: the log has reached {self._limit_bytes:,} bytes; the rest is dropped\n".encode()
        end = len(pending) if last else pending.rfind(b"\n") + 1
        self._unfinished = pending[end:]
        return as_lines(pending[:end].decode(errors="replace"))


def as_lines(text: str) -> str:
    """Text in which only line feeds end lines, and nothing can steer a terminal."""
    text = _TERMINAL_CODES.sub("", _LINE_END.sub("\n", text))
    return text if text.endswith("\n") or not text else text + "\n"


def read_log(path: str, offset: int, most: int) -> bytes:
    try:
        with Path(path).open("rb") as file:
            file.seek(offset)
            return file.read(max(0, min(most, os.fstat(file.fileno()).st_size - offset)))
    except FileNotFoundError:
        return b""


def take_logs(wanted: list[tuple[str, int, int]]) -> list[bytes]:
    """Read what is left of each file, and remove it."""
    rests = [read_log(*each) for each in wanted]
    for path, _, _ in wanted:
        Path(path).unlink(missing_ok=True)
    return rests


def flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
