"""Turns a row of any task's predictions into a sample for people to read."""

import json
import math
from typing import Any

import pyarrow as pa

from muster.wire.samples import ScoredSample, Texts

_TEXT_COLUMNS = ("prompt", "output", "prediction", "label", "finish_reason", "judge_output")
_SHORTEST_SHARE = 250
"""Of one text in a list. A list with too many texts for that loses its last ones."""


def is_shown(column: pa.Field) -> bool:
    return column.name != "sample_hash" and not column.name.endswith("_statistics") and column.type != pa.binary()


def scored_sample(row: dict[str, Any], correct: bool | None, most_characters: int) -> ScoredSample:
    """Return the row as a sample. A column longer than `most_characters` loses its middle."""
    cells = {name: value for name, value in row.items() if value is not None}
    found = ScoredSample(index=cells.pop("index"), sample=cells.pop("sample"), correct=correct)
    if isinstance(cells.get("correct"), bool):
        del cells["correct"]
    for name in ("label", "prediction"):  # A class is known by its name, where it has one.
        if f"{name}_name" in cells:
            cells[name] = cells.pop(f"{name}_name")
    for name, value in cells.items():
        if name not in _TEXT_COLUMNS and isinstance(value, int | float) and math.isfinite(value):
            found.values[name] = value
            continue
        whole = value if name in _TEXT_COLUMNS and _is_list_of_texts(value) else _as_text(value)
        shown = _cut_list(whole, most_characters) if isinstance(whole, list) else cut_text(whole, most_characters)
        if shown != whole:
            found.cut.append(name)
        if name in _TEXT_COLUMNS or (name == "task" and isinstance(value, str)):
            setattr(found, name, shown)
        else:
            found.values[name] = str(shown)
    return found


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str | None) for each in value)


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)


def _cut_list(texts: list[str | None], most: int) -> Texts:
    """Keep the same items of every list, so that an output stays beside its prediction."""
    kept = texts[: max(most // _SHORTEST_SHARE, 1)]
    if sum(len(text or "") for text in kept) <= most:
        return kept
    return [text and cut_text(text, most // len(kept)) for text in kept]


def cut_text(text: str, most: int) -> str:
    """Keep both ends, since a question and an answer come last. The ellipses let a redactor find a cut secret."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}...\n[{len(text) - 2 * half:,} characters are left out]\n...{text[-half:]}"
