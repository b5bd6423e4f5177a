"""Reads a question's right answers in any of their usual forms, and notes whether some question has none."""

from collections.abc import Mapping
from typing import Any

from muster_workers.data.records import Source
from muster_workers.interfaces.listing import SampleLister
from muster_workers.interfaces.samples import Sample
from muster_workers.tasks.prompting.cells import parsed

HAS_UNANSWERABLE = "has_unanswerable"
"""The key under which the plan pins it."""

_SPELT = ("{'", '{"', "['", '["', "[{", "[]")


class AnswerLister(SampleLister):
    def describe(self, source: Source, positions: Mapping[str, int]) -> None:
        super().describe(source, positions)
        # All rows are asked, so that `limit` does not change how the others are answered.
        if "is_impossible" in source.columns:
            cells = source.small_cells([source.columns.index("is_impossible")])
            found = any(str(own[0]).lower() in ("true", "1") for own in cells if own)
        else:
            labels = [positions["label"]] if "label" in positions else self._unread_labels(source)[:1]
            found = bool(labels) and any(right_answers(own[0]) == [] for own in source.small_cells(labels) if own)
        if found:
            self.contents.pinned[HAS_UNANSWERABLE] = True

    def sample_of(self, number: int, name: str, cells: dict[str, Any], source: Source) -> Sample:
        sample = super().sample_of(number, name, cells, source)
        return sample._replace(label=right_answers(sample.label))


def right_answers(cell: Any) -> Any:
    """Return the texts of a label as a list. Anything else, such as no label, is returned as it is."""
    answers = int(cell) if isinstance(cell, float) and cell.is_integer() else cell  # as pandas widens a year
    if isinstance(cell, str) and cell.startswith(_SPELT) and isinstance(answers := parsed(cell), str):
        return {"spelt": cell}
    if isinstance(answers, dict) and "text" in answers:
        answers = answers["text"]
    if isinstance(answers, list):
        return [each.get("text") if isinstance(each, dict) else each for each in answers]
    return (
        [str(answers)] if isinstance(answers, str | int | float) and answers != "" and answers == answers else answers
    )
