"""Matches the data's categories to the model's classes by name, since both COCO's ids and 0 to 79 are in use."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from muster.wire.base import suggestion
from muster_workers.base.failures import BadInput
from muster_workers.interfaces.labels import LabelMap, are_named, as_index, mapped_label

_UNMATCHED = 10**9
"""The categories that the model lacks are numbered from here."""
_NAME_THEM = "; give the names of its classes in `classes`"
# Darknet spells these as Pascal VOC does, and so do the models that took its list.
_COCOS_NAMES = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}


class Matching(NamedTuple):
    class_of: dict[str, int]
    """It lacks the categories that `label_map` drops."""
    warnings: list[str]


def match_categories(
    categories: Sequence[str], classes: Sequence[str] | None, label_map: LabelMap, *, share_numbers: bool
) -> Matching:
    """With `share_numbers`, a category that is a number is the model's class of that number."""
    names = list(classes or ()) if are_named(classes) else []
    by_name = {_plain(name): index for index, name in reversed(list(enumerate(names)))}
    class_of, unmatched = {}, list[str]()
    for category in categories:
        if (target := mapped_label(category, label_map)) is None:
            continue
        index = target if isinstance(target, int) else by_name.get(_plain(target))
        if index is None and (index := as_index(str(target))) is not None and names and not share_numbers:
            raise BadInput(
                "The data's categories are numbers without names, and datasets and models number theirs differently. "
                "Name each in `label_map`; or if they are the model's own numbers, give its classes as `classes`"
            )
        class_of[category] = _UNMATCHED + len(unmatched) if index is None else index
        unmatched += [category] * (index is None)
    if unmatched and len(unmatched) == len(class_of):
        advice = f"{suggestion(unmatched[0], names)} (`label_map` can translate them)" if names else _NAME_THEM
        raise BadInput(f"The model has none of the data's categories, such as {unmatched[0]!r:.80}{advice}")
    lacking = f"The model has no {unmatched[:10]}, so each counts as missed; `label_map` can translate or drop them"
    return Matching(class_of, [lacking] * bool(unmatched))


def _plain(name: str) -> str:
    plain = re.sub(r"[\s_-]", "", name.casefold())
    return _COCOS_NAMES.get(plain, plain)
