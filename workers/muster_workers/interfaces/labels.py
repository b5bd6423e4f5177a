"""Reads labels that name a class: their spelling, the markers for "no label", and `label_map`."""

import re
from collections.abc import Mapping, Sequence

from muster_workers.data.cell_refs import Unreadable

_INDEX = re.compile(r"\+?(\d{1,9})([.,]0*)?")  # a spreadsheet may write 1 as 1.0
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,9})([.,]0*)?")
# As Hugging Face's datasets, torch, pandas, R, spreadsheets, SQL dumps, Weka and SNLI write "no label".
_NO_LABEL = re.compile(r"(?i)-1(00)?([.,]0*)?|nan|#?n/?a|<na>|null|none|\\N|\?|-|")
_NAMELESS = re.compile(r"LABEL_\d+")

LabelMap = Mapping[str, int | str | None]


def is_dropped(label: str, label_map: LabelMap, data_classes: Sequence[str] | None = None) -> bool:
    """Return whether `label_map` maps the label to null, or else the class name that the data gives its number."""
    target, number = mapped_label(label, label_map), as_index(label)
    if target == label and data_classes and number is not None and number < len(data_classes):
        target = mapped_label(data_classes[number], label_map)
    return target is None


def is_unlabelled(label: str, label_map: LabelMap, classes: Sequence[str] | None = None) -> bool:
    """Return whether the label is a usual marker for "no label", which neither `label_map` nor the model knows."""
    return bool(_NO_LABEL.fullmatch(label)) and plain_label(label) not in map(
        plain_label, (*label_map, *(classes or ()))
    )


def are_named(classes: Sequence[str] | None) -> bool:
    """Return whether a model's classes have names of their own, and not the ones that transformers makes up."""
    return not all(map(_NAMELESS.fullmatch, classes or ()))


def as_index(label: str) -> int | None:
    return int(number[1]) if (number := _INDEX.fullmatch(label)) else None


def mapped_label(label: str, label_map: LabelMap) -> int | str | None:
    if label in label_map or not label_map:
        return label_map.get(label, label)
    return next((target for source, target in label_map.items() if plain_label(source) == plain_label(label)), label)


def plain_label(name: str) -> str:
    number = _WHOLE_NUMBER.fullmatch(name.strip())
    return str(int(number[1])) if number else " ".join(name.casefold().replace("_", " ").split())


def unlabelled(label: str) -> Unreadable:
    """Return the error for a sample whose label is empty, or a marker for "no label"."""
    advice = f" ({label!r} stands for none; if it is a class, give it in `label_map`)" if label else ""
    return Unreadable(f"it has no label{advice}")
