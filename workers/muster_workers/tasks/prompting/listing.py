"""Lists the columns that a prompt's templates read, and pins its shots."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import islice
from typing import Any

from muster.wire.prompts import Prompt
from muster.wire.redaction import redact_uri
from muster.wire.task_params import TaskParams
from muster.wire.templates import columns_in
from muster_workers.base.failures import BadInput
from muster_workers.data.cell_refs import CellReader, CellRef, Unreadable
from muster_workers.data.datasets import Dataset
from muster_workers.data.formats.delimited import Column
from muster_workers.data.formats.webdataset import index_shard
from muster_workers.data.inputs import Inputs
from muster_workers.data.records import Source
from muster_workers.data.text import decoded
from muster_workers.interfaces.listing import SampleLister
from muster_workers.interfaces.samples import Sample
from muster_workers.tasks.prompting.prompter import SHOTS, question_of


class PromptLister(SampleLister, ABC):
    """A template stands for its role. A sample has the cells that it reads under `template NAME` or `target NAME`."""

    def __init__(self, params: TaskParams, inputs: Inputs, *, of_shots: bool = False) -> None:
        """A lister `of_shots` reads only the columns that a shot shows."""
        super().__init__(params, inputs)
        self.prompt = params.prompt or Prompt()
        self.of_shots = of_shots
        self._class_names: dict[str, dict[int, str]] = {}
        self._always_empty = set(columns_in(self.prompt.template or ""))
        replaced = {"input": self.prompt.template, "label": self.prompt.target}
        roles = params.task_spec.roles if of_shots else params.roles
        self.roles = {name: role for name, role in roles.items() if not replaced.get(name)}
        self.reads_target = "label" in roles and bool(self.prompt.target)

    @abstractmethod
    def answer_of(self, shot: Sample) -> str:
        """Return the text that follows a shot's prompt. Raises `Unreadable`."""

    def named_columns(self) -> dict[str, Column]:
        """Return the columns that are read besides those of the roles, by their keys among a sample's cells."""
        return {
            f"{use} {name}": Column(f"prompt.{use}", name, ())
            for use in ("template", *["target"] * self.reads_target)
            for name in columns_in(getattr(self.prompt, use) or "")
        }

    def header(self) -> list[Column]:
        return [*super().header(), *self.named_columns().values()]

    def find_columns(self, source: Source) -> dict[str, int]:
        named = {key: column.find(source.columns, source.name) for key, column in self.named_columns().items()}
        return super().find_columns(source) | named

    def describe(self, source: Source, positions: Mapping[str, int]) -> None:
        super().describe(source, {key: place for key, place in positions.items() if key.split(" ")[0] in self.roles})
        for role, use in (("input", "template"), ("label", "target")):
            if names := [source.columns[place] for key, place in positions.items() if key.startswith(f"{use} ")]:
                self.columns_read[role] = names
        spelt = [*self.named_columns(), *(role for role in self.roles if self.roles[role].holds == "any")]
        classes = {key: source.class_names(source.columns[positions[key]]) for key in spelt}
        self._class_names = {key: dict(enumerate(names)) for key, names in classes.items() if names}

    def sample_of(self, number: int, name: str, cells: dict[str, Any], source: Source) -> Sample:
        """Spell a class by its name, since that is what a model reads and writes. -1 stands for none."""
        for key, names in self._class_names.items():
            cells[key] = names.get(cells[key]) if isinstance(cells[key], int) else cells[key]
        return super().sample_of(number, name, cells, source)

    def note(self, sample: Sample) -> None:
        self._always_empty = {name for name in self._always_empty if sample.cells[f"template {name}"] == ""}

    def note_shot(self, shot: Sample) -> None:
        """Take note of a shot. All are noted before the first `answer_of`."""

    def conclude(self) -> list[str]:
        self.warnings += [
            f"The template's column {name!r} is empty in all samples" for name in sorted(self._always_empty)
        ]
        if self.prompt.shots:
            self.contents.pinned[SHOTS] = self._shots(self.prompt.shots, self.prompt.shots_data or "")
            if (self.prompt.shots_data, self.prompt.shots_split) == (self.params.data, self.params.split):
                self.warnings.append("The shots are rows of the data, so the model is shown those samples' answers")
        return super().conclude()

    def _shots(self, count: int, uri: str) -> list[Any]:
        shots, samples = [], list(islice(self._samples_of(uri), count))
        for sample in samples:
            self.note_shot(sample)
        for sample in samples:
            try:
                shot = self._with_contents(sample)
                shots.append([question_of(self.prompt, shot), self.answer_of(shot)])
            except Unreadable as reason:
                raise BadInput(f"The shot {sample.name} of {redact_uri(uri)} cannot be shown: {reason}") from None
        if len(shots) < count:
            raise BadInput(f"{redact_uri(uri)} has {len(shots):,} rows, but `prompt.shots` is {count:,}")
        return shots

    def _samples_of(self, uri: str) -> Iterator[Sample]:
        inputs, encoding = self.inputs, self.params.encoding
        lister = type(self)(self.params, inputs, of_shots=True)
        subset = self.params.subset if uri == self.params.data else None
        dataset = Dataset(inputs, uri, of_images=False, split=self.prompt.shots_split, subset=subset, encoding=encoding)
        for source in dataset.sources(lister.header(), lambda uri: index_shard(inputs, uri, encoding), document=None):
            yield from lister.samples(source, 0, "")

    def _with_contents(self, sample: Sample) -> Sample:
        def content(cell: Any) -> Any:
            if isinstance(cell, CellRef) and isinstance(cell := next(reader.read([cell])), Unreadable):
                raise cell
            return decoded(cell, self.params.encoding) if isinstance(cell, bytes) else cell

        with closing(CellReader(self.inputs)) as reader:
            cells = {key: content(cell) for key, cell in sample.cells.items()}
            return sample._replace(label=content(sample.label), cells=cells)
