"""Prints tables and lines in which a user's text cannot steer the terminal."""

import os
import re
from collections.abc import Sequence

from typer import echo, style

from muster._text.table import text_table

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_COLOURS = {"succeeded": "green", "failed": "red", "running": "cyan", "starting": "cyan"}


def harmless(text: str) -> str:
    return _CONTROLS.sub(" ", text)


def print_table(rows: Sequence[Sequence[str]], alignments: str = "", *, has_header: bool = True) -> None:
    """Print a table, in colour only on a terminal."""
    plain = [list(map(harmless, row)) for row in rows]
    for number, (row, line) in enumerate(zip(plain, text_table(plain, alignments).split("\n"), strict=False)):
        if has_header and number == 0:
            line = style(line, bold=True)
        elif state := next((cell for cell in row[:3] if cell in _COLOURS), None):
            line = line.replace(state, style(state, fg=_COLOURS[state]), 1)
        echo(line, color=False if os.environ.get("NO_COLOR") else None)
