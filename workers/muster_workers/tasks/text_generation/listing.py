"""Finds the columns of a generation task: also a judge's, and those of outputs that were recorded."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from muster.wire.task_params import TaskParams
from muster.wire.tasks.text_generation import OUTPUT, GenerationArgs
from muster.wire.templates import columns_in
from muster_workers.base.failures import BadInput
from muster_workers.data.cell_refs import Unreadable
from muster_workers.data.formats.delimited import Column
from muster_workers.data.inputs import Inputs
from muster_workers.data.records import Source
from muster_workers.interfaces.samples import Sample
from muster_workers.interfaces.task_metrics import OWN_COLUMNS
from muster_workers.models.backend import backend_for
from muster_workers.models.user_code import UserCode
from muster_workers.tasks.prompting.listing import PromptLister
from muster_workers.tasks.prompting.prompter import question_cells
from muster_workers.tasks.text_generation.labels import EARLIER_HASH, label_of, right_answers
from muster_workers.tasks.text_generation.programs import code_in

JUDGE, HAS_CHATS, SEVERAL_LABELS, SEVERAL_OUTPUTS = "judge", "has_chats", "several_labels", "several_outputs"
"""What the plan pins. With `SEVERAL_...`, that column of the predictions holds lists."""
CODE_BEFORE = "code_before"
"""A column of the predictions, so that they can be run later. The plan pins whether there is one."""


class GenerationLister(PromptLister):
    def __init__(self, params: TaskParams, inputs: Inputs, *, of_shots: bool = False) -> None:
        super().__init__(params, inputs, of_shots=of_shots)
        self._args: GenerationArgs = params.parsed_task_args()
        self._recorded = None if of_shots else params.recorded_column
        self._latest_number = -1
        self._all_spell_lists = params.has_labels
        self._has_floats = False
        if self._args.wanted == [JUDGE] and not params.columns.label and not of_shots:
            self.roles = {name: role for name, role in self.roles.items() if name != "label"}

    def check_params(self, code: UserCode) -> None:
        if judge := self._args.judge:
            params = judge.params(self.params.code)
            self.contents.pinned[JUDGE] = list(backend_for(params, self.inputs).pin())

    def named_columns(self) -> dict[str, Column]:
        named = super().named_columns()
        if self._args.judge and not self.of_shots:
            names = (name for name in columns_in(self._args.judge.template) if name != OUTPUT)
            named |= {f"{JUDGE} {name}": Column("task_args.judge.template", name, ()) for name in names}
        return named | ({OUTPUT: Column("model", self._recorded, ())} if self._recorded else {})

    def header(self) -> list[Column]:
        return [each for each in super().header() if not self._recorded or each.given or each.param != "columns.input"]

    def find_columns(self, source: Source) -> dict[str, int]:
        found = super().find_columns(source)
        if self._recorded and {*OWN_COLUMNS, "finish_reason"} <= set(source.columns):  # An earlier job's predictions.
            found |= {name: source.columns.index(name) for name in ("index", EARLIER_HASH, "finish_reason")}
            found |= {CODE_BEFORE: source.columns.index(CODE_BEFORE)} if CODE_BEFORE in source.columns else {}
        return found

    def find_column(self, role: str, source: Source) -> dict[str, int]:
        column = self.column(role)
        return {role: column.find(source.columns if column.given else self._others(source.columns), source.name)}

    def guess_input(self, free: Sequence[str], source: Source) -> dict[str, int]:
        if not self._recorded:
            return super().guess_input(free, source)
        fitting = self.column("input").matches(self._others(free))  # No model needs it, so there may be none.
        return {"input": fitting[0]} if len(fitting) == 1 else {}

    def samples(self, source: Source, first: int, prefix: str) -> Iterator[Sample]:
        """Give an earlier job's samples their own numbers, so that the two jobs can be compared."""
        for sample in super().samples(source, first, prefix):
            number = sample.cells.pop("index", sample.number)
            if not isinstance(number, int) or number <= self._latest_number:
                raise BadInput(
                    f"The `index` of {sample.name} in {source.name} is out of order; give one job's predictions"
                )
            self._latest_number = number
            yield sample._replace(number=number)

    def note(self, sample: Sample) -> None:
        super().note(sample)
        holds_lists: dict[str, Any] = {
            HAS_CHATS: sample.cells.get("input"),
            SEVERAL_OUTPUTS: sample.cells.get(OUTPUT),
        }
        self.contents.pinned |= {key: True for key, cell in holds_lists.items() if isinstance(cell, list)}
        if sample.cells.get(CODE_BEFORE) or code_in([self.prompt.template, *question_cells(sample)]):
            self.contents.pinned[CODE_BEFORE] = True
        if not self.params.has_labels:
            return
        with suppress(Unreadable):  # The rank that scores it says why.
            if isinstance(label := label_of(self.prompt, sample), list):
                self.contents.pinned[SEVERAL_LABELS] = True
            self._has_floats |= isinstance(label, float) and label.is_integer()
            self._all_spell_lists &= isinstance(label, str) and label.startswith(("['", '["'))

    def conclude(self) -> list[str]:
        if self._all_spell_lists:
            self.warnings.append(
                "Each label is a text that spells a list, and is compared as it is spelt. "
                "If it lists several right answers, save the data as JSON Lines or Parquet"
            )
        if self._has_floats and "exact_match" in self._args.wanted:
            self.warnings.append("The labels are floats, and for `exact_match` 42.0 is not 42; use `number_match`")
        return super().conclude()

    def answer_of(self, shot: Sample) -> str:
        return right_answers(self.prompt, shot, self.params.encoding)[0]

    def _others(self, names: Sequence[str]) -> list[str]:
        """Blank the recorded column's name, so that it is not also taken for a role."""
        return ["" if name == self._recorded else name for name in names]
