"""Matches the data's labels to the model's classes."""

import re
from collections import defaultdict
from collections.abc import Sequence

from muster.wire.base import suggestion
from muster_workers.failures import BadInput

_INDEX = re.compile(r"\+?(\d{1,9})([.,]0*)?")  # a spreadsheet may write 1 as 1.0


def class_indices(labels: Sequence[str], classes: Sequence[str] | None, class_count: int) -> dict[str, int]:
    """The class of each of the dataset's distinct labels.

    It looks at all of them together: if the classes are named "1" to "5", a lone "1" could mean either of two.
    """
    if classes is not None and len(classes) != class_count:
        raise BadInput(f"The model names {len(classes)} classes, but gives {class_count} logits")
    by_name = _indices_by_name(classes or [])
    named = {label: found for label in labels if (found := by_name.get(label) or by_name.get(_plain(label)))}
    if len(named) < len(labels) and any(_INDEX.fullmatch(name) for name in classes or []):
        named = {}  # where names are numbers, the labels are all names or all indices
    indices = {}
    for label in labels:
        number = _INDEX.fullmatch(label)
        if len(named.get(label, [])) > 1:
            raise BadInput(f"The label {label!r} fits the classes {named[label]}; write its index instead")
        if label in named:
            indices[label] = named[label][0]
        elif number and int(number[1]) < class_count:
            indices[label] = int(number[1])
        else:
            names = f", or their names{suggestion(label, classes)}" if classes else "; it has no class names"
            raise BadInput(f"The model has no class {label!r:.80}. Labels are 0 to {class_count - 1}{names}")
    return indices


def _indices_by_name(classes: Sequence[str]) -> dict[str, list[int]]:
    """An exact name goes before one in another case, and that before a synonym: "tench, Tinca tinca"."""
    found: dict[str, list[int]] = {}
    for spellings in (
        lambda name: {_plain(synonym) for synonym in name.split(",")},
        lambda name: {_plain(name)},
        lambda name: {name},
    ):
        tier = defaultdict(list)
        for index, name in enumerate(classes):
            for spelling in spellings(name):
                tier[spelling].append(index)
        found |= tier
    return found


def _plain(name: str) -> str:
    number = _INDEX.fullmatch(name)
    return str(int(number[1])) if number else " ".join(name.casefold().replace("_", " ").split())


def could_be_indices(class_of: dict[str, int], class_count: int) -> bool:
    """Whether labels that were read as names would all do as indices too, and then mean other classes."""
    numbers = {label: int(number[1]) for label in class_of if (number := _INDEX.fullmatch(label))}
    return len(numbers) == len(class_of) and max(numbers.values()) < class_count and numbers != class_of
