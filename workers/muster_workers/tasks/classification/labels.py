"""Matches the data's labels to the model's classes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from muster.wire.base import suggestion
from muster_workers.base.failures import BadInput
from muster_workers.interfaces.labels import (
    LabelMap,
    are_named,
    as_index,
    is_dropped,
    is_unlabelled,
    mapped_label,
    plain_label,
)

_SYNSET = re.compile(r"n\d{8}")
_TRUTH = {"false": 0, "true": 1}


class Matching(NamedTuple):
    class_of: dict[str, int]
    warnings: list[str]


def check_class_count(classes: Sequence[str] | None, class_count: int) -> None:
    if classes is not None and len(classes) != class_count:
        raise BadInput(f"The model names {len(classes)} classes, but gives {class_count} logits; check `classes`")


def match_labels(
    labels: Sequence[str],
    classes: Sequence[str] | None,
    class_count: int,
    label_map: LabelMap = MappingProxyType({}),
    data_classes: Sequence[str] | None = None,
    *,
    limit_advice: str = "",
) -> Matching:
    """Return the class of each distinct label. `data_classes` is what the data says that its numbers stand for.

    It looks at all of them together: if the classes are named "1" to "5", a lone "1" could mean either of two.
    Labels that `is_dropped` or `is_unlabelled` picks out get no class. `limit_advice` is given if `limit` cut the data.
    """
    check_class_count(classes, class_count)
    has_names = are_named(classes)
    by_name, warnings = _indices_by_name(classes or []), []
    if any(_SYNSET.fullmatch(str(each).lower()) for each in (*labels, *label_map.values(), *(data_classes or []))):
        by_name = _synsets(classes if has_names else None, class_count) | by_name
        if not has_names:
            warnings.append("The model names no classes, so they were taken to be ImageNet's in the usual order")
    meant = {
        label: target
        for label in labels
        if (target := mapped_label(label, label_map)) is not None
        and not (is_dropped(label, label_map, data_classes) or is_unlabelled(label, label_map, classes))
    }
    if data_classes and (renamed := _by_data_classes(meant, data_classes, label_map, by_name)) is not None:
        meant |= renamed
    elif data_classes and classes and has_names:
        warnings += _check_same_numbering(data_classes, classes, by_name)
    occurring = set(map(plain_label, (*labels, *(data_classes or [])))) if label_map else set()
    if unused := [key for key in label_map if plain_label(key) not in occurring]:
        warnings.append(f"The data has none of these labels in `label_map`: {unused[:10]}")
    class_of = _classes_of(meant, by_name, classes, class_count)
    if not data_classes:
        _check_minus_one([label for label in labels if is_unlabelled(label, label_map, classes)], meant, class_count)
    return Matching(class_of, [*warnings, *_warnings_on(class_of, meant, class_count, bool(label_map), limit_advice)])


def _by_data_classes(
    meant: Mapping[str, int | str],
    data_classes: Sequence[str],
    label_map: LabelMap,
    by_name: Mapping[str, list[int]],
) -> dict[str, int | str] | None:
    """Return the names that the data's numbers stand for, since the model may number the same classes otherwise.

    None if the model does not know all those names, so that the numbers must do.
    """
    numbered = {label: number for label in meant if (number := as_index(label)) is not None}
    names = {label: data_classes[number] for label, number in numbered.items() if number < len(data_classes)}
    targets = {label: mapped_label(name, label_map) for label, name in names.items() if meant[label] == label}
    renamed = {label: target for label, target in targets.items() if target is not None}
    unknown = [name for name in renamed.values() if isinstance(name, str) and len(_lookup(by_name, name)) != 1]
    if unknown and any(renamed[label] != names[label] for label in renamed):
        raise BadInput(f"`label_map` gives no class of the model for the data's class {unknown[0]!r:.80}")
    return None if unknown else renamed


def _check_same_numbering(
    data_classes: Sequence[str], classes: Sequence[str], by_name: Mapping[str, list[int]]
) -> list[str]:
    """Refuse data that numbers its classes otherwise than the model. Return a warning if nothing tells."""
    if not _agree(data_classes, by_name):
        raise BadInput(
            f"The data numbers its classes as {list(data_classes[:10])}, "
            f"and the model as {list(classes[:10])}; say which is which in `label_map`"
        )
    if len(data_classes) != len(classes):
        raise BadInput(f"The data has {len(data_classes)} classes, and the model {len(classes)}; give `label_map`")
    if any(_lookup(by_name, name) for name in data_classes):
        return []
    pairs = ", ".join(f"{ours} as {theirs}" for ours, theirs in zip(data_classes[:5], classes, strict=False))
    return [f"The data and the model name their classes differently, and were matched by number: {pairs}"]


def _check_minus_one(markers: Sequence[str], meant: Mapping[str, int | str], class_count: int) -> None:
    """Refuse -1 as "no label" where it may be a class, as among -1 and 1, since a whole class would be skipped."""
    others = set(map(plain_label, meant))
    if "-1" in map(plain_label, markers) and others <= {"0", "1"} and len(others) < class_count:
        raise BadInput(
            f"The labels are {', '.join(['-1', *sorted(others)])}, so -1 may be a class or may mean that a sample has "
            'no label. Give each its class in `label_map`, or drop those samples with {"-1": null}'
        )


def _warnings_on(
    class_of: Mapping[str, int], meant: Mapping[str, int | str], class_count: int, is_mapped: bool, limit_advice: str
) -> Iterator[str]:
    numbers = {label: as_index(str(name)) for label, name in meant.items()}
    if numbers != class_of and all(number in range(class_count) for number in numbers.values()):
        yield "The labels were read as the model's class names, but would do as indices too; check `label_name`"
    if (present := len(set(class_of.values()))) < class_count:
        how = "; its labels were read as the model's own indices" if numbers == class_of and not is_mapped else ""
        which = "sample that `limit` took" if limit_advice else "data"
        yield (
            f"The {which} has {present:,} of the model's {class_count:,} classes, and is scored against all{how}. "
            f"Any other class that is predicted lowers `macro_f1`{limit_advice and f'; {limit_advice}'}"
        )


def _classes_of(
    meant: Mapping[str, int | str], by_name: Mapping[str, list[int]], classes: Sequence[str] | None, class_count: int
) -> dict[str, int]:
    texts = {name for name in meant.values() if isinstance(name, str)}
    named = {name: found for name in texts if (found := _lookup(by_name, name))}
    if len(named) < len(texts) and any(as_index(name) is not None for name in classes or []):
        named = {}  # where names are numbers, the labels are all names or all indices
    class_of = {}
    for label, name in meant.items():
        index = name if isinstance(name, int) else as_index(name)
        if isinstance(name, str) and name in named:
            if len(named[name]) > 1:
                raise BadInput(f"The label {name!r} fits the classes {named[name]}; give its index in `label_map`")
            index = named[name][0]
        elif index is None and class_count == 2:
            index = _TRUTH.get(str(name).lower())
        if index is None or index not in range(class_count):
            names = (
                f", or their names{suggestion(str(name), classes)}" if classes else "; give their names in `classes`"
            )
            raise BadInput(
                f"The model has no class {name!r:.80}. Labels are 0 to {class_count - 1}{names} "
                "(`label_map` can translate them)"
            )
        class_of[label] = index
    return class_of


def _lookup(by_name: Mapping[str, list[int]], name: str) -> list[int]:
    return by_name.get(name) or by_name.get(plain_label(name), [])


def _agree(data_classes: Sequence[str], by_name: Mapping[str, list[int]]) -> bool:
    """Return whether the names that both know have the same numbers. A few of ImageNet's share a synonym."""
    known = [index in found for index, name in enumerate(data_classes) if (found := _lookup(by_name, name))]
    return sum(known) >= 0.98 * len(known)


def _synsets(classes: Sequence[str] | None, class_count: int) -> dict[str, list[int]]:
    from timm.data import ImageNetInfo, infer_imagenet_subset  # slow to import

    subset = infer_imagenet_subset({"num_classes": class_count})
    if subset is None:
        return {}
    info = ImageNetInfo(subset)
    for index in (0, 1, class_count - 1) if classes else ():
        if plain_label((classes or [])[index].partition(",")[0]) != plain_label(
            info.index_to_description(index).partition(",")[0]
        ):
            return {}
    return {synset: [index] for index, synset in enumerate(info.label_names())}


def _indices_by_name(classes: Sequence[str]) -> dict[str, list[int]]:
    """Index the classes by their names, then in any case, and then by synonyms, as in "tench, Tinca tinca"."""
    found: dict[str, list[int]] = {}
    for spellings in (
        lambda name: {plain_label(synonym) for synonym in name.split(",")},
        lambda name: {plain_label(name)},
        lambda name: {name},
    ):
        tier = defaultdict(list)
        for index, name in enumerate(classes):
            for spelling in spellings(name):
                tier[spelling].append(index)
        found |= tier
    return found
