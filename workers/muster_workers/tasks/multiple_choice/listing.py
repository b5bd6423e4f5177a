"""Finds a question's choices, which are one column of lists or a column each."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from muster.wire.task_params import TaskParams
from muster_workers.data.cell_refs import Unreadable
from muster_workers.data.formats.delimited import Column, plain_name
from muster_workers.data.inputs import Inputs
from muster_workers.data.records import Source
from muster_workers.interfaces.samples import Sample
from muster_workers.tasks.multiple_choice.choices import AnswerKey, readings, with_choices
from muster_workers.tasks.prompting.cells import cells_for, filled
from muster_workers.tasks.prompting.listing import PromptLister

_ONE_CHOICE = re.compile(r"((?:choice|option|ending|answer|sol)_?|)([a-z]|\d{1,2})")


class QuestionLister(PromptLister):
    def __init__(self, params: TaskParams, inputs: Inputs, *, of_shots: bool = False) -> None:
        super().__init__(params, inputs, of_shots=of_shots)
        self._answers = AnswerKey(params.label_map)

    def find_column(self, role: str, source: Source) -> dict[str, int]:
        given, names, positions = self.params.columns.choices, source.columns, []
        if role == "choices" and isinstance(given, list):
            positions = [Column("columns.choices", name, ()).find(names, source.name) for name in given]
        elif role == "choices" and not given and not self.column(role).matches(names):
            positions = _numbered(names)
        numbered = {f"choices {number}": position for number, position in enumerate(positions)}
        return numbered or super().find_column(role, source)

    def may_be_empty(self, role: str) -> bool:
        return True  # The choices may be whole sentences.

    def sample_of(self, number: int, name: str, cells: dict[str, Any], source: Source) -> Sample:
        target = cells_for("target", cells)  # A class's number says which choice it is, and its name may not.
        sample = super().sample_of(number, name, cells, source)
        if self.prompt.target and self.reads_target:
            with suppress(Unreadable):  # It then has no label, and is skipped for that.
                sample = sample._replace(label=filled(self.prompt.target, target).strip())
        return sample._replace(cells=with_choices(sample.cells))

    def answer_of(self, shot: Sample) -> str:
        right = readings(shot.label, shot.cells, self.params.label_map).get(self._answers.reading)
        if right is None:
            raise Unreadable(f"its label {shot.label!r:.80} names none of its choices in the way that the data's do")
        return str(shot.cells["choices"][right])

    def note(self, sample: Sample) -> None:
        super().note(sample)
        if sample.cells["choices"] and self.params.has_labels:
            self._answers.note(sample.label, sample.cells, sample.name)

    def note_shot(self, shot: Sample) -> None:
        if shot.cells["choices"] and not self.params.has_labels:  # Only the shots can show how labels are written.
            self._answers.note(shot.label, shot.cells, shot.name)

    def conclude(self) -> list[str]:
        self.contents.answer_reading = self._answers.reading
        return [*self._answers.warnings(), *super().conclude()]


def _numbered(names: Sequence[str]) -> list[int]:
    """Return the positions of columns like A, B, C or option1, option2, in that order."""
    matches = {place: match for place, name in enumerate(names) if (match := _ONE_CHOICE.fullmatch(plain_name(name)))}
    places = sorted(matches, key=lambda place: matches[place][2].zfill(2))
    marks = [int(mark) if (mark := matches[place][2]).isdigit() else ord(mark) - ord("a") for place in places]
    in_a_row = len(marks) > 1 and marks[0] in (0, 1) and marks == list(range(marks[0], marks[0] + len(marks)))
    return places if in_a_row and len({match[1] for match in matches.values()}) == 1 else []
