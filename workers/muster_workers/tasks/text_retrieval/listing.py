"""Lists the documents as the samples, and pins the queries, which every rank needs."""

import hashlib
import json
import random
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from muster.wire.redaction import redact_uri
from muster.wire.uris import hub_reference
from muster_workers.base.failures import BadInput
from muster_workers.base.iterators import batched
from muster_workers.data.cell_refs import Unreadable
from muster_workers.data.formats.beir import Beir
from muster_workers.interfaces.context import RankContext
from muster_workers.interfaces.listing import Contents, SampleLister, unit_size
from muster_workers.interfaces.samples import Sample, as_text

MOST_QUERIES = 100_000
CORPUS = "corpus"
"""The key under which the plan pins the hash and the size of the corpus."""
OWN_QUERY = "own_query"
"""The cell of a document that is itself a query, with that query's row."""

_QUERIES = "queries"
_WINDOW_DOCUMENTS, _WINDOW_CHARACTERS = 2**15, 2**26
_UNITS_OF_A_LARGE_CORPUS = 32  # Each stores candidates for every query, so they grow with the corpus.


class Query(NamedTuple):
    number: int
    id: str
    text: str
    grades: dict[str, int]
    """Of the documents that were judged."""


def queries_in(contents: Contents) -> list[Query]:
    return [Query(*each) for each in contents.pinned[_QUERIES]]


class CorpusLister(SampleLister):
    has_own_units = True

    def own_units(self, rank: RankContext) -> Iterator[list[list[Sample]]]:
        uri, batch_size, seen = self.inputs.pinned(self.params.data or ""), self.params.batch_size, 0
        self.data_revision = on_hub.revision if (on_hub := hub_reference(uri)) else None
        queries = self._queries(data := Beir(self.inputs, uri, self.params.encoding))
        self.contents.pinned[_QUERIES], self.contents.row_is = list(map(list, queries)), "document"
        for window in _windows(self._documents(data, queries)):
            seen += len(window)
            size = max(unit_size(seen, batch_size), seen // _UNITS_OF_A_LARGE_CORPUS)
            yield list(batched(sorted(window, key=lambda each: -len(each.cells["input"])), size))

    @property
    def _name(self) -> str:
        return redact_uri(self.params.data or "")

    def _queries(self, data: Beir) -> list[Query]:
        params, texts = self.params, data.queries()
        if params.has_labels:
            grades = data.judgements(params.split or params.parsed_task_args().split)
        else:
            grades = {key: {} for key in texts}
        for key in (each for each in grades if each not in texts):
            raise BadInput(f"The qrels of {self._name} name the query {key!r:.80}, which is not among its queries")
        keys = list(enumerate(key for key in texts if key in grades))
        if params.shuffle:
            rng = random.Random(params.seed)
            keys.sort(key=lambda _: rng.random())
        if not 0 < len(keys := sorted(keys[: params.limit])) <= MOST_QUERIES:
            raise BadInput(
                f"{self._name} has {len(keys):,} queries, but a job takes 1 to {MOST_QUERIES:,}; see `limit`"
            )
        queries = []
        for number, key in keys:
            try:
                queries.append(Query(number, key, as_text(texts[key]), grades[key]))
            except Unreadable as reason:
                raise BadInput(f"Cannot read the query {key!r:.80} of {self._name}: {reason}") from None
        return queries

    def _documents(self, data: Beir, queries: list[Query]) -> Iterator[Sample]:
        rows, digest, id_hashes = {each.id: row for row, each in enumerate(queries)}, hashlib.sha256(), array("q")
        unseen = {key for query in queries for key, grade in query.grades.items() if grade > 0}
        relevant = len(unseen)
        for number, (key, text, title) in enumerate(data.documents(self.column("input"))):
            whole = " ".join(str(part) for part in (title, text) if part is not None and part == part).strip()
            cells: dict[str, object] = {"input": whole}
            if key in rows and (query := queries[rows[key]]).text == text and query.grades.get(key, 0) <= 0:
                cells[OWN_QUERY] = rows[key]
            digest.update(json.dumps([key, whole]).encode())
            id_hashes.append(hash(key))
            unseen.discard(key)
            yield Sample(number, key, "", cells)
        self._check_ids(np.array(id_hashes))
        if unseen and len(unseen) == relevant:
            raise BadInput(
                f"The corpus of {self._name} has none of the relevant documents, such as {min(unseen)!r:.80}"
            )
        if unseen:
            self.warnings.append(f"The corpus lacks {len(unseen):,} relevant document(s), which count as not found")
        self.contents.pinned[CORPUS] = [digest.hexdigest(), len(id_hashes)]

    def _check_ids(self, hashes: np.ndarray) -> None:
        order = hashes.argsort(kind="stable")
        for place in np.flatnonzero(np.diff(hashes[order]) == 0)[:1]:
            first, second = order[place : place + 2] + 1
            raise BadInput(f"Documents {first:,} and {second:,} of the corpus of {self._name} have the same id")


def _windows(documents: Iterable[Sample]) -> Iterator[list[Sample]]:
    window, characters = [], 0
    for document in documents:
        window.append(document)
        characters += len(document.cells["input"])
        if len(window) == _WINDOW_DOCUMENTS or characters > _WINDOW_CHARACTERS:
            yield window
            window, characters = [], 0
    if window:
        yield window
