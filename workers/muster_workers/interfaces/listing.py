"""Turns the rows of a dataset into a task's samples. It runs while the job is planned, with no model loaded."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel

from muster.wire.base import Document, added_field
from muster.wire.redaction import redact_uri
from muster.wire.task_params import TaskParams
from muster_workers.base.failures import BadInput
from muster_workers.data.cell_refs import CellRef, file_ref
from muster_workers.data.formats.delimited import Column, DelimitedSource, plain_name
from muster_workers.data.inputs import Inputs
from muster_workers.data.records import Source
from muster_workers.data.schemes.registry import beside
from muster_workers.data.text import LONGEST_CELL
from muster_workers.interfaces.kept_columns import KeptColumns
from muster_workers.interfaces.samples import Sample
from muster_workers.interfaces.text_check import TextCheck

if TYPE_CHECKING:
    from muster_workers.interfaces.context import RankContext
    from muster_workers.models.user_code import UserCode

_MOST_LABELS = 100_000
_MOST_BATCHES_IN_A_UNIT = 32
_FEWEST_UNITS = 14
_IDENTIFIER_NAME = re.compile(r"(.*_)?([gu]?u?id|idx|index|key|no|nr|number|row)|#|unnamed:_\d+")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")


class Contents(BaseModel):
    """What listing the data has shown. It is part of the plan, and of its hash."""

    stretches: list[int] = []
    """The number of units in each sort window, which is a run of consecutive samples that are grouped by length."""
    labels: list[str] = []
    """Each distinct one, if they are classes."""
    data_classes: list[str] | None = None
    """What the data says that its labels' numbers stand for."""
    answer_reading: str = "key"
    """How a label names one of its sample's choices."""
    row_is: str = ""
    missing_from_source: int = 0
    pinned: dict[str, Any] = added_field({})
    """Any other JSON that a task must see the same on every rank and in every attempt, such as its shots."""
    kept_schema: str = added_field("")
    """The types of the columns in `keep`."""

    def class_name(self, number: int) -> str:
        """Return the name that the data gives a class number, or else the number as text."""
        names = self.data_classes or ()
        return names[number] if 0 <= number < len(names) else str(number)


class SampleLister:
    """Finds the columns for the roles in a task's spec, and makes a sample of each row. Few tasks need a subclass."""

    has_own_units: ClassVar[bool] = False
    """Whether `own_units` lists its samples, since they are not the rows of `data`."""

    def __init__(self, params: TaskParams, inputs: Inputs) -> None:
        self.params = params
        self.roles = params.roles
        self.inputs = inputs
        self.contents = Contents()
        self.columns_read: dict[str, list[str]] = {}
        """Their names, by role."""
        self.warnings: list[str] = []
        self.data_revision: str | None = None
        """The commit that `own_units` read, if the data is on the hub."""
        self.kept = KeptColumns(params)
        self._labels: dict[str, None] = {}
        self._text_checks: dict[str, TextCheck] = {}
        self._has_rows = False

    @property
    def document(self) -> Document | None:
        """What one sample of a plain text file is, or None if the task reads only tables."""
        return None

    def check_params(self, code: "UserCode") -> None:
        """Raise `BadInput` before any data is read, for a mistake that the API could not see."""

    def own_units(self, rank: "RankContext") -> Iterator[list[list[Sample]]]:
        """Yield runs of consecutive samples, each cut into units."""
        raise NotImplementedError

    def header(self) -> list[Column]:
        """Return the columns by which a table's header row is known."""
        return [self.column(name) for name, role in self.roles.items() if not role.optional and role.holds != "choices"]

    def column(self, role: str) -> Column:
        return Column(f"columns.{role}", getattr(self.params.columns, role), self.params.task_spec.roles[role].names)

    def find_columns(self, source: Source) -> dict[str, int]:
        """Return the position of each role's column. The input comes last, since it may be whatever is left."""
        found: dict[str, int] = {}
        for role in sorted(self.roles.keys() - {"input"}, key=lambda role: (role != "label", role)):
            if getattr(self.params.columns, role) or not self.roles[role].optional:
                found |= self.find_column(role, source)
        taken = [*found.values(), *self._unread_labels(source)]
        free = ["" if position in taken else name for position, name in enumerate(source.columns)]
        if "input" in self.roles:
            is_named = self.params.columns.input is not None
            found |= self.find_column("input", source) if is_named else self.guess_input(free, source)
        if len(set(found.values())) < len(found):
            raise BadInput(f"`columns` gives one column of {source.name} two roles")
        return found

    def find_column(self, role: str, source: Source) -> dict[str, int]:
        """Return the role's position under its name. A role with several columns has the keys `ROLE 0`, `ROLE 1`."""
        return {role: self.column(role).find(source.columns, source.name)}

    def guess_input(self, free: Sequence[str], source: Source) -> dict[str, int]:
        """Return the input's position. In `free`, the names of the columns that have a role already are blank."""
        of_files = self.roles["input"].holds != "text"
        if source.file_column in free and (of_files or source.file_column != "image"):
            return {"input": free.index(source.file_column)}
        left = [position for position, name in enumerate(free) if name]
        # Without a column of labels, nothing shows that the first line of a lone column is a header.
        may_be_a_sample = not self.params.has_labels and len(free) == 1 and isinstance(source, DelimitedSource)
        if len(left) == 1 and not may_be_a_sample and (of_files or not _is_named_like_an_id(free[left[0]])):
            return {"input": left[0]}
        return self.input_by_name(free, source)

    def input_by_name(self, free: Sequence[str], source: Source) -> dict[str, int]:
        column = self.column("input")
        return {"input": column.find(free if column.matches(free) else source.columns, source.name)}

    def samples(self, source: Source, first: int, prefix: str) -> Iterator[Sample]:
        """Yield one file's samples, numbered from `first`, and with `prefix` before their names."""
        positions = self.find_columns(source)
        self.describe(source, positions)
        kept = self.kept.positions_in(source)
        for number, record in enumerate(source.records([*positions.values(), *kept]), first):
            if record.fault:
                raise BadInput(record.fault)
            if any(type(cell) is str and len(cell) > LONGEST_CELL for cell in record.cells):
                raise BadInput(f"A cell at {record.name} of {source.name} has over {LONGEST_CELL:,} characters")
            cells = dict(zip(positions, record.cells, strict=False))
            sample, self._has_rows = self.sample_of(number, prefix + record.name, cells, source), True
            for role, check in self._text_checks.items():
                check.note(sample.cells.get(role))
            if self.params.kept_columns:
                sample = sample._replace(kept=self.kept.of_row(prefix + record.name, record.cells[len(positions) :]))
            yield sample

    def describe(self, source: Source, positions: Mapping[str, int]) -> None:
        """Record what a file says about itself, before its rows are read."""
        self.contents.row_is = source.row_is
        self.warnings += source.warnings
        if "label" in self.roles:
            names = source.class_names(source.columns[positions["label"]])
            if self._has_rows and names != self.contents.data_classes:
                raise BadInput(f"{source.name} numbers its classes otherwise than the files before it")
            self.contents.data_classes = names
        for key, position in positions.items() if self.roles else ():
            role, name = key.partition(" ")[0], source.columns[position]
            if name not in self.columns_read.setdefault(role, []):
                self.columns_read[role].append(name)
            if role != "label" and self.roles[role].holds == "text" and role not in self._text_checks:
                self._text_checks[role] = self._text_check(role, name, source)

    def may_be_empty(self, role: str) -> bool:
        """Return whether a column of texts that the user has named may be empty in every row."""
        return role != "input"

    def sample_of(self, number: int, name: str, cells: dict[str, Any], source: Source) -> Sample:
        label = cells.pop("label") if "label" in self.roles else ""
        if "label" in self.roles and self.roles["label"].holds == "class":
            label = _class_label(label, name, source)
        for key, cell in cells.items():
            if key in self.roles and self.roles[key].holds in ("image", "audio") and (path := path_in(cell)):
                name, cells[key] = f"{name} ({redact_uri(path)})", file_ref(beside(source.uri, path))
        return Sample(number, name, label, cells)

    def weight(self, tokens: int) -> int:
        """Return how many samples one of so many tokens counts as. One that outweighs a unit is scored in parts."""
        return 1

    def note(self, sample: Sample) -> None:
        """Take note of a sample that will be scored. Those that `limit` leaves out do not come here."""
        if sample.label and self.roles["label"].holds == "class":
            self._labels[sample.label] = None
            if len(self._labels) > _MOST_LABELS:
                raise BadInput(f"The data has over {_MOST_LABELS:,} distinct labels; check `columns.label`")

    def conclude(self) -> list[str]:
        """Complete `contents` once all samples have been noted, and return the warnings about the data."""
        self.contents.labels, self.contents.kept_schema = list(self._labels), self.kept.serialized_schema()
        return [*(warning for check in self._text_checks.values() for warning in check.conclude()), *self.warnings]

    def _unread_labels(self, source: Source) -> list[int]:
        """Return where a job without labels would find them, so that it guesses its input as an evaluation does."""
        if self.params.has_labels or "label" not in self.params.task_spec.roles:
            return []
        return self.column("label").matches(source.columns)

    def _text_check(self, role: str, column: str, source: Source) -> TextCheck:
        is_named = getattr(self.params.columns, role) is not None
        usual_names = (*self.roles["input"].names, *self.roles[role].names)
        return TextCheck(
            role,
            f"The column {column!r:.80} of {source.name}",
            may_be_empty=is_named and self.may_be_empty(role),
            is_doubtful=not is_named and plain_name(column) not in usual_names,
        )


def unit_size(samples: int, batch_size: int) -> int:
    """Return how many of so many samples make a unit. Small data gets small units, so that it spreads over ranks."""
    return batch_size * min(max(round(samples / batch_size / _FEWEST_UNITS), 1), _MOST_BATCHES_IN_A_UNIT)


def _is_named_like_an_id(column: str) -> bool:
    return bool(_IDENTIFIER_NAME.fullmatch(plain_name(_CAMEL_CASE.sub("_", column))))


def _class_label(cell: Any, name: str, source: Source) -> str:
    if isinstance(cell, CellRef | list | dict):
        raise BadInput(f"The label in {name} of {source.name} is neither a text nor a number; check `columns.label`")
    return "" if cell is None or cell != cell else str(cell).strip()  # pandas writes NaN for none.


def path_in(cell: Any) -> str | None:
    """Return the path or URL by which a cell names its file, or None if the cell holds the file itself."""
    path = cell.get("path") if isinstance(cell, dict) else cell
    return path.strip() if isinstance(path, str) and not path.startswith("data:") else None
