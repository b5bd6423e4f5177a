"""What a report is made of. Every text here is shown as text."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Literal, NamedTuple

from muster.wire.samples import ScoredSample

Quantity = Literal["count", "bytes", "seconds"]
Cell = str | int | float | None

MOST_ROWS = 100
"""Of a table. The report says how many more there are."""


@dataclass
class Block:
    """One part of a report. A subclass's first field is its content."""

    title: str
    _: KW_ONLY
    note: str = ""

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to show. An empty block is left out, so a kind need not check."""
        return not getattr(self, fields(self)[len(fields(Block))].name)


@dataclass
class Figures(Block):
    """The few numbers that a reader came for."""

    values: Mapping[str, str]


@dataclass
class Table(Block):
    rows: Sequence[Sequence[Cell]]
    header: Sequence[str] = ()
    left_out: int = field(init=False)

    def __post_init__(self) -> None:
        self.rows, self.left_out = self.rows[:MOST_ROWS], max(len(self.rows) - MOST_ROWS, 0)


@dataclass
class Bars(Block):
    """A bar chart. A row is a label and a number for each further column, and each column has its own scale."""

    rows: Sequence[tuple[str, *tuple[float, ...]]]
    header: Sequence[str]
    unit: Quantity = "count"
    totals: Sequence[float] | None = None
    """What each column's shares are of."""


@dataclass
class Intervals(Block):
    rows: Sequence[tuple[str, float | None, tuple[float, float] | None]]
    fractions: Sequence[str]
    """The rows that lie between 0 and 1, and so are drawn on one scale."""
    methods: Mapping[str, str] = field(default_factory=dict)
    """The name of the method behind each row's interval."""


class Row(NamedTuple):
    label: str
    value: float | None
    interval: tuple[float, float] | None
    detail: Cell = ""
    remark: str = ""
    note: str = ""
    """What stands under the label."""


@dataclass
class Estimates(Block):
    """A forest plot: values of one quantity with their intervals, on a scale that fits them."""

    rows: Sequence[Row]
    header: tuple[str, str, str]
    """Of the label, the value and the detail."""
    reference: float | None = None
    """A value that is marked with a line in every row."""
    lists_jobs: bool = False
    """Whether each row's detail is a job's id."""


class Point(NamedTuple):
    x: float
    y: float
    interval: tuple[float, float] | None


@dataclass
class Trend(Block):
    """Lines through values with their intervals, on axes that fit them."""

    series: Mapping[str, Sequence[Point]]


@dataclass
class Matrix(Block):
    names: Sequence[str]
    counts: Sequence[Sequence[int]]
    """A row for each label, and a column for each prediction."""
    totals: Sequence[int]
    """Of each row, with the columns that are not shown."""


@dataclass
class Lines(Block):
    series: Mapping[str, Sequence[tuple[float, float]]]
    x_unit: Quantity
    y_unit: Quantity
    logarithmic_x: bool = False


@dataclass
class Curves(Block):
    """A small chart for each name, of its values by step."""

    series: Mapping[str, Sequence[tuple[int, float]]]


class Picture(NamedTuple):
    jpeg: bytes
    captions: Sequence[str]


@dataclass
class Pictures(Block):
    pictures: Sequence[Picture]
    are_large: bool = False


Mark = Literal["", "right", "wrong", "missed"]


class Phrase(NamedTuple):
    """Some words of a text."""

    text: str
    mark: Mark = ""
    tag: str = ""
    """What stands after them in small letters, such as an entity's type."""


class Passage(NamedTuple):
    heading: str
    lines: Mapping[str, Sequence[Phrase]]
    """By what each shows, such as the label or the prediction."""


@dataclass
class Passages(Block):
    """Texts with marked words."""

    passages: Sequence[Passage]


@dataclass
class Alignments(Block):
    """Under each heading, pairs of a right word and the word that was given for it. Either may be empty."""

    alignments: Sequence[tuple[str, Sequence[tuple[str, str]]]]


@dataclass
class Samples(Block):
    """Some of an evaluation's samples, with a filter for the wrong ones."""

    samples: Sequence[ScoredSample]
    total: int
    wrong: int
    """Like `total`, it counts the samples that are not shown too."""


@dataclass
class Drawing(Block):
    svg: bytes


@dataclass
class Text(Block):
    text: str
    folded: bool = False


def warnings(texts: Sequence[str]) -> Table:
    return Table("Warnings", [[text] for text in texts])
