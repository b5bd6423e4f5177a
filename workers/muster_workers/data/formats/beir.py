"""A folder in BEIR's layout: `corpus`, `queries` and `qrels/SPLIT`, each a table of any format or a folder of them."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

from muster.wire.redaction import redact_uri
from muster_workers.base.failures import BadInput
from muster_workers.data.folders import files_under, suffix_of
from muster_workers.data.formats.base import DataFile
from muster_workers.data.formats.delimited import Column
from muster_workers.data.formats.registry import TABLE_SUFFIXES, open_table
from muster_workers.data.inputs import Inputs
from muster_workers.data.splits import chosen_split

_PART = re.compile(r"(?:[^/]+/)??(corpus|queries|qrels)(?:/(.+?))?(?:-\d+-of-\d+)?\.\w+(?:\.gz)?")
_GRADE = re.compile(r"-?\d{1,9}(\.0*)?")
_QUERY = [Column("data", None, ("_id", "id", "query_id", "qid")), Column("data", None, ("text", "query", "question"))]
_DOCUMENT_ID = Column("data", None, ("_id", "id", "doc_id", "docid", "corpus_id"))
_TITLE = Column("data", None, ("title",))
_JUDGEMENT = [
    Column("data", None, ("query_id", "query-id", "qid")),
    Column("data", None, ("corpus_id", "corpus-id", "doc_id", "docid")),
    Column("data", None, ("score", "relevance")),
]


class Beir:
    def __init__(self, inputs: Inputs, uri: str, encoding: str | None) -> None:
        self._inputs = inputs
        self._uri = uri
        self._encoding = encoding
        files = files_under(inputs, inputs.archive_as_folder(uri)) or {}
        found = {name: _PART.fullmatch(name) for name in files if suffix_of(name) in TABLE_SUFFIXES}
        # A file and its gzipped or converted copy may lie side by side.
        by_stem = {name.removesuffix(".gz").rpartition(".")[0]: name for name, each in found.items() if each}
        self._parts = [(each[1], each[2] or "", files[name].uri) for name in by_stem.values() if (each := found[name])]
        tops = {name[: each.start(1)] for name, each in found.items() if each}
        if len(tops) > 1:
            raise BadInput(
                f"{redact_uri(uri)} holds several datasets; name one, such as {posixpath.dirname(max(tops))}"
            )

    def queries(self) -> dict[str, Any]:
        """Return each query's text by its id."""
        found: dict[str, Any] = {}
        for where, (key, text) in self._rows(self._files("queries"), _QUERY):
            if found.setdefault(_as_id(key, where), text) != text:
                raise BadInput(f"{where} has the id of an earlier query, {key!r:.80}")
        return found

    def judgements(self, split: str | None) -> dict[str, dict[str, int]]:
        """Return the grades of each query's judged documents."""
        every = self._files("qrels")
        splits = {uri: name for part, name, uri in self._parts if part == "qrels" and name}
        chosen = chosen_split(splits.values(), split or ("test" if splits else None), self._uri)
        found: dict[str, dict[str, int]] = {}
        for where, (query, document, grade) in self._rows(
            [uri for uri in every if splits.get(uri) == chosen], _JUDGEMENT
        ):
            if not _GRADE.fullmatch(str(grade).strip()):
                raise BadInput(f"{where} has the score {grade!r:.80}, which is no whole number")
            found.setdefault(_as_id(query, where), {})[_as_id(document, where)] = int(float(grade))
        return found

    def documents(self, text: Column) -> Iterator[tuple[str, Any, Any]]:
        """Yield each document's id, text and title."""
        for where, (key, own, *title) in self._rows(self._files("corpus"), [_DOCUMENT_ID, text], _TITLE):
            yield _as_id(key, where), own, next(iter(title), None)

    def _files(self, part: str) -> list[str]:
        if not (files := [uri for own, _, uri in self._parts if own == part]):
            raise BadInput(
                f"{redact_uri(self._uri)} has no {part}. "
                "It must be a folder in BEIR's layout, with corpus.jsonl, queries.jsonl and qrels/test.tsv"
            )
        return files

    def _rows(
        self, files: Sequence[str], needed: Sequence[Column], optional: Column | None = None
    ) -> Iterator[tuple[str, list[Any]]]:
        for uri in files:
            source = open_table(DataFile(self._inputs, uri, needed, self._encoding))
            for column in (each for each in needed if each.param == "data" and not each.matches(source.columns)):
                raise BadInput(f"{source.name} needs a header with the column {column.usual_names[0]!r}")
            positions = [each.find(source.columns, source.name) for each in needed]
            for record in source.records(positions + (optional.matches(source.columns)[:1] if optional else [])):
                if record.fault:
                    raise BadInput(record.fault)
                yield f"{record.name.capitalize()} of {source.name}", record.cells


def _as_id(cell: Any, where: str) -> str:
    if not isinstance(cell, str | int) or not (key := str(cell).strip()):
        raise BadInput(f"{where} lacks an id")
    return key
