"""Lists the samples in `data`, without reading any image."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import quote, urljoin

import pyarrow as pa

from muster.wire.evaluate import EvaluateParams
from muster.wire.redaction import redact_uri
from muster.wire.uris import job_reference, local_path, scheme_of
from muster_workers.data import shards
from muster_workers.data.inputs import Inputs
from muster_workers.data.parquet import from_parquet
from muster_workers.data.tables import Column, Table
from muster_workers.data.text import TextFile
from muster_workers.failures import BadInput

_LABEL_NAMES = ("label", "labels", "class", "cls", "target", "category")
_INPUT_NAMES = {
    # The names of pairs are here so that a table of pairs is refused, not scored on half of each.
    "text-classification": (
        *("text", "sentence", "input", "text_a", "text_b", "text_pair"),
        *("sentence1", "sentence2", "question", "premise", "hypothesis"),
    ),
    "image-classification": ("image", "input", "path", "image_path", "file", "filename", "file_name", "url"),
}


class Sample(NamedTuple):
    """Its content is `text`, or the file at `uri`, or `size` bytes of that file from `offset`."""

    name: str
    label: str
    text: str | None = None
    uri: str | None = None
    offset: int | None = None
    size: int | None = None
    modified_ns: int | None = None
    """Of a local file, so that a retry reuses no score of an image that has changed."""


SCHEMA = pa.schema(
    dict.fromkeys(("name", "label", "text", "uri"), pa.string())
    | dict.fromkeys(("offset", "size", "modified_ns"), pa.int64())
)


class Dataset:
    def __init__(self, params: EvaluateParams, inputs: Inputs) -> None:
        self._params = params
        self._inputs = inputs
        self._label = Column("columns.label", params.columns.label, _LABEL_NAMES)
        self._input = Column("columns.input", params.columns.input, _INPUT_NAMES[params.task])
        self.missing_from_source = 0
        """Counts up as `samples` passes the rows that a download failed to get."""

    def samples(self) -> Iterator[Sample]:
        match job_reference(self._params.data):
            case (job_id, ""):
                return self._in_shards(job_id)
            case _:
                return self._in_table()

    def _in_table(self) -> Iterator[Sample]:
        data = self._params.data
        file = TextFile(self._inputs.file(data), redact_uri(data))
        table = Table(file, [self._input, self._label])
        input_place, label_place = self._places(table.columns, file.name)
        for line, cells in table.rows():
            name, label, content = f"line {line}", cells[label_place].strip(), cells[input_place]
            if self._params.task == "text-classification":
                yield Sample(name, label, text=content)
            elif content.strip():
                uri = _beside(data, content.strip())
                yield Sample(f"{name} ({redact_uri(content.strip())})", label, uri=uri, modified_ns=_modified_ns(uri))
            else:
                yield Sample(name, label)

    def _places(self, columns: Sequence[str], place: str) -> tuple[int, int]:
        label = self._label.find(columns, place)
        others = [index for index, name in enumerate(columns) if index != label and name]
        content = others[0] if self._input.given is None and len(others) == 1 else self._input.find(columns, place)
        if content == label:
            raise BadInput(f"The column {columns[label]!r} of {place} cannot be both the input and the label")
        return content, label

    def _in_shards(self, job_id: str) -> Iterator[Sample]:
        place = f"The dataset of job {job_id}"
        names = shards.shards_among(list(self._inputs.artifacts_of(job_id)))
        if not names:
            raise BadInput(f"Job {job_id} made no dataset; to use one of its artifacts, write job://{job_id}/NAME")
        for shard in names:
            table = from_parquet(b"".join(self._inputs.stream(f"job://{job_id}/{shard}.parquet")))
            carried = [name for name in table.column_names if name not in shards.OWN_COLUMNS]
            label = carried[self._label.find(carried, place)]
            from_column = self._input.given is not None and self._params.task == "text-classification"
            text = carried[self._input.find(carried, place)] if from_column else None
            for row in table.to_pylist():
                if row["status"] != shards.SUCCESS:
                    self.missing_from_source += 1
                elif text:
                    yield Sample(row["key"], row[label].strip(), text=row[text])
                else:
                    yield Sample(
                        row["key"],
                        row[label].strip(),
                        uri=f"job://{job_id}/{shard}.tar",
                        offset=row["payload_offset"],
                        size=row["payload_bytes"],
                    )


def _beside(table: str, cell: str) -> str:
    """The URI that a cell names: its own, or a path from the table's folder."""
    if scheme_of(cell):
        return cell
    relative = cell.replace("\\", "/")  # as Windows writes paths
    if path := local_path(table):
        return str(path.parent / relative)
    if scheme_of(table) in ("http", "https"):
        return urljoin(table, quote(relative))
    return f"{table.rpartition('/')[0]}/{PurePosixPath(relative)}"


def _modified_ns(uri: str) -> int | None:
    with suppress(OSError, ValueError):  # reported when the sample is read
        return path.stat().st_mtime_ns if (path := local_path(uri)) else None
    return None
