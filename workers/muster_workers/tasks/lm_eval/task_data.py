"""Gives each task its dataset: the job's own files, or one commit of the hub's copy."""

import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from muster.wire.redaction import redact_uri
from muster.wire.task_params import TaskParams
from muster.wire.uris import hub_reference
from muster_workers.base.failures import BadInput, first_line
from muster_workers.data.cell_refs import CellReader, CellRef, Unreadable
from muster_workers.data.datasets import Dataset
from muster_workers.data.formats.delimited import DelimitedSource
from muster_workers.data.formats.webdataset import index_shard
from muster_workers.data.inputs import Inputs
from muster_workers.data.records import Source
from muster_workers.data.whole_rows import columns_of

datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Otherwise each load is reported to Hugging Face.
datasets.disable_caching()  # A cached `map` ignores the random state, with which some tasks shuffle their choices.

_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+")
_NUMBERS = {int: re.compile(r"\s*-?(0|[1-9]\d{0,17})\s*"), float: re.compile(r"\s*-?(0|[1-9]\d{0,17})(\.\d+)?\s*")}


class TaskData:
    def __init__(self, params: TaskParams, inputs: Inputs, commits: Mapping[str, str]) -> None:
        """`commits` are those that an earlier attempt read."""
        self.given: dict[str, dict[str, str]] = params.parsed_task_args().datasets
        self.commits = dict(commits)
        """Of each hub dataset that has been read, by its URI."""
        self.warnings: list[str] = []
        self._inputs = inputs
        self._encoding = params.encoding

    def beat(self) -> None:
        self._inputs.beat()

    def commit_of(self, path: str | None, revision: str | None) -> str | None:
        """Return the commit to read if a `dataset_path` is a repository on the hub, which the job must be allowed."""
        if not is_repository(path):
            return None
        return self._commit(f"hf://datasets/{path}" + (f"@{revision.replace('/', '%2F')}" if revision else ""))

    def splits_of(self, config: Any) -> datasets.DatasetDict:
        """Read the splits that the job gives for a task. Those that it leaves out are empty."""
        given, scored = self.given[config.task], config.test_split or config.validation_split
        if scored not in given:
            raise BadInput(f"`task_args.datasets.{config.task}` needs the split {scored!r}, which that task scores")
        named = (scored, config.training_split, config.validation_split, config.fewshot_config.split)
        splits = {name: self._split(uri, name, config.dataset_name) for name, uri in given.items() if name in named}
        empty = datasets.Dataset(splits[scored].data.table.slice(0, 0))
        return datasets.DatasetDict(dict.fromkeys(filter(None, named), empty) | splits)

    def _commit(self, uri: str) -> str | None:
        if (dataset := hub_reference(uri)) is None:
            return None
        self._inputs.check(uri)
        if (key := dataset._replace(path="").uri) not in self.commits:
            self.commits[key] = self._inputs.hub.commit_of(dataset.repo, dataset.revision)
        return self.commits[key]

    def _split(self, uri: str, split: str, subset: str | None) -> datasets.Dataset:
        is_whole = bool((on_hub := hub_reference(uri)) and not on_hub.path)
        dataset = Dataset(
            self._inputs,
            uri,
            of_images=False,
            split=split if is_whole else None,
            subset=subset if is_whole else None,
            encoding=self._encoding,
            revision=self._commit(uri),
        )
        sources = dataset.sources([], partial(index_shard, self._inputs, encoding=self._encoding), document="line")
        rows = [row for source in sources for row in self._rows(source)]
        self.warnings += dataset.warnings
        if not rows:
            raise BadInput(f"{redact_uri(uri)} has no rows")
        columns = {}
        for name in {name: None for row in rows for name in row}:
            try:
                columns[name] = pa.array([row.get(name) for row in rows])
            except (pa.ArrowException, OverflowError, UnicodeError) as error:
                raise BadInput(
                    f"The column {name!r:.80} of {redact_uri(uri)} must hold values of one type: {first_line(error)}"
                ) from None
        return datasets.Dataset(pa.table(columns))

    def _rows(self, source: Source) -> list[dict[str, Any]]:
        positions, rows = columns_of(source), []
        for record in source.records(list(positions.values())):
            if record.fault:
                raise BadInput(record.fault)
            rows.append(record.cells)
            self.beat()
        self.warnings += source.warnings
        read = _with_numbers if isinstance(source, DelimitedSource) else partial(self._filled, source.name)
        columns = [list(read(list(cells))) for cells in zip(*rows, strict=True)]
        return [dict(zip(positions, cells, strict=True)) for cells in zip(*columns, strict=True)]

    def _filled(self, source: str, cells: list[Any]) -> Iterator[Any]:
        with closing(CellReader(self._inputs)) as reader:
            contents = reader.read([cell for cell in cells if isinstance(cell, CellRef)])
            for cell in cells:
                if isinstance(content := next(contents) if isinstance(cell, CellRef) else cell, Unreadable):
                    raise BadInput(f"Cannot read a row of {source}: {content}")
                yield content


def is_repository(path: str | None) -> bool:
    return bool(path and _REPOSITORY.fullmatch(path) and not Path(path).exists())


def _with_numbers(cells: list[Any]) -> list[Any]:
    """Read a CSV column of numbers as `datasets` would, since a task takes 1 for a position and "1" for a text."""
    for kind, pattern in _NUMBERS.items():
        if any(cells) and all(pattern.fullmatch(cell) for cell in cells if cell):
            return [kind(cell) if cell else None for cell in cells]
    return cells
