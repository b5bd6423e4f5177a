"""Spells the data's tags as the model does."""

from collections.abc import Sequence

from muster.wire.base import suggestion
from muster_workers.base.failures import BadInput
from muster_workers.interfaces.labels import LabelMap, are_named, as_index, mapped_label, plain_label
from muster_workers.tasks.token_classification.entities import OUTSIDE, parts_of, types_in


def translated(
    tags: Sequence[str], classes: Sequence[str], label_map: LabelMap, *, share_numbers: bool
) -> dict[str, str]:
    """Return the model's tag for each of the data's. `label_map` may name whole tags, or only their types.

    With `share_numbers`, a tag that is a number is the model's class of that number.
    """
    if not are_named(classes):
        raise BadInput("The model does not name its tags; give them in its order in `classes`, as in O,B-PER,I-PER")
    known = {plain_label(name): name for name in types_in(classes)}

    def of_model(tag: str) -> str:
        target = mapped_label(tag, label_map)
        if target == tag and (index := as_index(tag)) is not None:
            if not share_numbers:
                raise BadInput(
                    "The data's tags are numbers without names, and datasets and models number theirs differently. "
                    "Name each in `label_map`; or if they are the model's own numbers, give its tags as `classes`"
                )
            target = index
        if isinstance(target, int):
            if target not in range(len(classes)):
                raise BadInput(f"The model has no tag {target}; its tags are 0 to {len(classes) - 1}")
            return classes[target]
        prefix, kind = parts_of(target or OUTSIDE)
        renamed = mapped_label(kind, label_map) if target == tag and kind != OUTSIDE else kind
        if renamed is None:
            return OUTSIDE
        return f"{prefix}{'-' * bool(prefix)}{known.get(plain_label(str(renamed)), renamed)}"

    found = {tag: of_model(tag) for tag in tags}
    if (of_data := types_in(found.values())) and of_data.isdisjoint(known.values()):
        first = min(of_data)
        raise BadInput(
            f"The model has none of the data's types, such as {first!r:.80}{suggestion(first, known.values())} "
            "(`label_map` can translate them)"
        )
    return found
