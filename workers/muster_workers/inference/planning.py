"""Lists the samples and groups them into units, from the data alone."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import ClassVar, NamedTuple, Self

from muster.wire.base import added_field
from muster.wire.redaction import redact_uri
from muster.wire.task_params import MOST_CLASSES, TaskParams
from muster_workers.base.failures import BadInput
from muster_workers.data.cell_refs import CellRef
from muster_workers.data.datasets import Dataset
from muster_workers.data.formats.webdataset import Index
from muster_workers.data.inputs import Inputs, file_name
from muster_workers.data.text import TextFile
from muster_workers.inference.sampling import simple_sample, stratified_sample
from muster_workers.interfaces.context import RankContext
from muster_workers.interfaces.listing import Contents, SampleLister, unit_size
from muster_workers.interfaces.plans import MOST_WARNINGS, Plan
from muster_workers.interfaces.samples import Sample
from muster_workers.models.backend import Pin
from muster_workers.models.capabilities import WHOLE, Part

SCORING_VERSION = 2
"""Raise it with any change to what a task computes from the same model and data, and revisit `predecessor`."""

_SORT_WINDOW_BATCHES = 256
_SORT_WINDOW_TOKENS = 2**23
_UNITS_OF_LARGE_DATA = 32  # Each is a file, so they grow with the data.
_MOST_BATCHES_IN_A_SHARD = 64  # A rank holds a whole shard in memory.
_SHORT_TEXT_CHARACTERS = 512
_TOKEN = re.compile(r"\w{1,8}|[^\w\s]")


class TaskPlan(Plan):
    unhashed: ClassVar[set[str]] = Plan.unhashed | {"columns", "limit_advice"}

    contents: Contents
    revision: str | None
    weights_sha256: str | None
    code_sha256: str | None
    code_fingerprint: str | None
    """Only for the plan's hash, so that a retry reuses nothing once any of the code's files has changed."""
    adapter_sha256: str | None = added_field(None)
    data_revision: str | None = added_field(None)
    """The commit of a dataset on the hub."""
    plugin_fingerprint: str = added_field("")
    """The same for the code of a plug-in's task."""
    scoring_version: int = added_field(1)
    """It is part of the plan's hash, so units that were scored by different methods are stored apart."""
    classes: list[str] | None = added_field(None)
    """The names that the param `classes` gives."""
    parts: dict[int, Part] = added_field({})
    """By number, the units that each score a part of one long document."""
    columns: dict[str, list[str]] = added_field({})
    """The names of those that were read, by role."""
    limit_advice: str = added_field("")
    """How to get more classes into the sample, if `limit` has cut the data."""

    @property
    def pin(self) -> Pin:
        return Pin(self.revision, self.weights_sha256, self.code_sha256, self.adapter_sha256)

    @property
    def samples(self) -> int:
        return self.rows - sum(part.number > 0 for part in self.parts.values())

    def part_in(self, unit: int) -> Part:
        return self.parts.get(unit, WHOLE)

    def is_outdated(self) -> bool:
        return self.scoring_version != SCORING_VERSION

    def predecessor(self) -> Self:
        return self.model_copy(update={"scoring_version": 1})


class Group(NamedTuple):
    """The samples of one unit, or a single document that `parts` units share."""

    samples: list[Sample]
    parts: int = 1


class Planner:
    """Groups samples into units. Its public attributes are complete once `groups` has been read to its end."""

    def __init__(self, lister: SampleLister, dataset: Dataset, index_of: Callable[[str], Index]) -> None:
        self._params = lister.params
        self._lister = lister
        self._dataset = dataset
        self._index_of = index_of
        self._listed = 0
        self.revision = dataset.revision
        self.limit_advice = ""
        self.warnings: list[str] = []

    def groups(self) -> Iterator[Group]:
        """Yield groups of texts of like length, to save padding. The longest come first, so that ranks end together."""
        batch_size, seen = self._params.batch_size, 0
        for window in self._sort_windows(self._noted(self._limited(self._samples()))):
            seen += sum(weight for _, weight, _ in window)
            size = unit_size(seen, batch_size)
            window.sort(key=lambda entry: -entry[0])
            groups = _filled(window, size)
            self._lister.contents.stretches.append(sum(group.parts for group in groups))
            for samples, parts in groups:
                yield Group(sorted(samples, key=lambda sample: sample.number), parts)

    def _sort_windows(self, samples: Iterable[Sample]) -> Iterator[list[tuple[int, int, Sample]]]:
        """Yield runs of consecutive samples, each as (estimated tokens, weight, sample)."""
        of_texts, window, tokens = self._params.task_spec.input_holds == "text", [], 0
        for sample in samples:
            length = sum(map(_rough_tokens, sample.cells.values())) if of_texts else 0
            window.append((length, self._lister.weight(length), sample))
            tokens += sum(
                len(cell) // 4 for cell in (*sample.cells.values(), *sample.kept.values()) if type(cell) is str
            )
            if len(window) == _SORT_WINDOW_BATCHES * self._params.batch_size or tokens > _SORT_WINDOW_TOKENS:
                yield window
                window, tokens = [], 0
        if window:
            yield window

    def _limited(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        """Yield the samples that `limit` takes, in the data's order. Each keeps its number in the whole data."""
        limit = self._params.limit
        if limit is None:
            yield from samples
        elif shuffles(self._params, self._dataset):
            draw = stratified_sample if self._dataset.is_ordered_by_label else simple_sample
            yield from draw(samples, limit, self._params.seed)
            self.limit_advice = "raise `limit` to get more of them" if self._listed > limit else ""
        else:
            yield from islice(samples, limit)
            self.limit_advice = "if the data is ordered by label, set `shuffle`" if self._listed == limit else ""

    def _samples(self) -> Iterator[Sample]:
        lister, contents = self._lister, self._lister.contents
        header = lister.header()
        lines = not self._params.has_labels and len(header) == 1 and not header[0].given
        for source in self._dataset.sources(header, self._index_of, document=lister.document, lines=lines):
            missing_before = contents.missing_from_source
            prefix = f"{file_name(source.uri)}, " if self._dataset.has_several_tables else ""
            for sample in lister.samples(source, self._listed, prefix):
                self._listed, contents.missing_from_source = self._listed + 1, missing_before + source.missing
                yield sample
            contents.missing_from_source = missing_before + source.missing

    def _noted(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for sample in samples:
            self._lister.note(sample)
            self._lister.kept.note(sample)
            yield sample
        self._lister.contents.missing_from_source += self._dataset.missing
        self.warnings = list(dict.fromkeys([*self._dataset.warnings, *self._lister.conclude()]))[:MOST_WARNINGS]


class OrderedPlanner(Planner):
    """Makes each unit a run of consecutive samples, so that the units' outputs are in the data's order."""

    def groups(self) -> Iterator[Group]:
        batch_size, seen = self._params.batch_size, 0
        for window in self._sort_windows(self._noted(self._limited(self._samples()))):
            seen += sum(weight for _, weight, _ in window)
            batches = min(seen // _UNITS_OF_LARGE_DATA // batch_size, _MOST_BATCHES_IN_A_SHARD)
            size = max(unit_size(seen, batch_size), batches * batch_size)
            yield from (Group(samples) for samples, _ in _filled(window, size))


class OwnUnitsPlanner:
    """Stands for `Planner` where a task finds and groups its samples by itself."""

    limit_advice = ""

    def __init__(self, lister: SampleLister, rank: RankContext) -> None:
        self._lister = lister
        self._rank = rank
        self.revision: str | None = None
        self.warnings: list[str] = []

    def groups(self) -> Iterator[Group]:
        for units in self._lister.own_units(self._rank):
            self._lister.contents.stretches.append(len(units))
            yield from (Group(sorted(samples, key=lambda sample: sample.number)) for samples in units)
        self.revision = self._lister.data_revision
        self.warnings = list(dict.fromkeys(self._lister.conclude()))[:MOST_WARNINGS]


def _filled(window: Iterable[tuple[int, int, Sample]], size: int) -> list[Group]:
    """Fill one group after another, until its samples weigh `size`."""
    groups, filled = list[Group](), size
    for _, weight, sample in window:
        if filled >= size:
            groups.append(Group([], math.ceil(weight / size)))
            filled = 0
        groups[-1].samples.append(sample)
        filled += weight
    return groups


def shuffles(params: TaskParams, dataset: Dataset) -> bool:
    """Return whether `limit` takes a random sample."""
    return dataset.is_ordered_by_label if params.shuffle is None else params.shuffle


def class_names(params: TaskParams, inputs: Inputs) -> list[str] | None:
    """Return the names that the param `classes` lists, or that its file has on its lines."""
    if not isinstance(params.classes, str):
        return params.classes
    file = TextFile(inputs.file(params.classes), redact_uri(params.classes), params.encoding)
    names = list(islice(filter(None, map(str.strip, file.lines())), MOST_CLASSES + 1))
    if not 2 <= len(names) <= MOST_CLASSES:
        raise BadInput(f"{file.name} must name 2 to {MOST_CLASSES:,} classes, one on each line")
    return names


def _rough_tokens(cell: object) -> int:
    """Estimate a cell's tokens, well enough to sort by. The model's tokenizer would make rank 0 do all ranks' work."""
    if isinstance(cell, CellRef):
        return (cell.size or 0) // 4
    if isinstance(cell, list):
        return max(map(_rough_tokens, cell), default=0)
    if isinstance(cell, dict):
        return sum(map(_rough_tokens, cell.values()))
    if not isinstance(cell, str):
        return 0
    return len(_TOKEN.findall(cell)) if len(cell) < _SHORT_TEXT_CHARACTERS else len(cell) // 4
