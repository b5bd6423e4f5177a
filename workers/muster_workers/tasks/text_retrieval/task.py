"""Exact search. Each unit of documents stores its best for every query, and rank 0 merges those one at a time."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from muster.wire.tasks.text_retrieval import RetrievalArgs
from muster_workers.base.blocks import Block, Passage, Passages, Phrase, Table
from muster_workers.base.failures import on_out_of_memory
from muster_workers.base.iterators import batched
from muster_workers.base.numbers import exact
from muster_workers.data.parquet import from_parquet, to_parquet
from muster_workers.interfaces.samples import Sample, as_text, content_hash
from muster_workers.interfaces.task import TRUNCATED, Predicted, ReducingTask, Scores, Summary, TaskContext
from muster_workers.models.capabilities import Embedded, Prepared, TextEmbedder
from muster_workers.models.similarity import similarities
from muster_workers.tasks.text_retrieval.candidates import NONE, best_of, keys_of, unpacked
from muster_workers.tasks.text_retrieval.listing import CORPUS, OWN_QUERY, CorpusLister, Query, queries_in
from muster_workers.tasks.text_retrieval.metrics import measures

_KEYS, _DOCUMENTS = "candidates/", "documents/"
_SCORES_AT_ONCE = 2**22
_SHOWN_CHARACTERS, _SHOWN_DOCUMENTS = 160, 3
_TYPES = {"ranking": pa.list_(pa.string()), "scores": pa.list_(pa.float32()), "relevant": pa.list_(pa.string())}


class _Document(NamedTuple):
    text: str
    own_query: int | None


class TextRetrieval(ReducingTask[TextEmbedder]):
    lister = CorpusLister
    counts = "documents"
    args: RetrievalArgs

    def __init__(self, model: TextEmbedder, context: TaskContext) -> None:
        super().__init__(model, context)
        self._queries, self._device = queries_in(context.contents), context.rank.devices[0]
        self._query_prefix = model.prefix_for("query", self.args.query_prefix)
        self._document_prefix = model.prefix_for("document", self.args.document_prefix)
        self._beginnings: dict[str, str] = {}
        """Of the documents that `reduce` found, or that were judged."""
        self._truncated = 0

    def prepare(self, sample: Sample) -> _Document:
        return _Document(as_text(sample.cells["input"]), sample.cells.get(OWN_QUERY))

    def predict(self, samples: Iterable[Prepared]) -> Iterator[Predicted]:
        if not (documents := {each.number: each for each in samples}):
            return
        best, were_cut = torch.empty(len(self._queries), 0, dtype=torch.int64, device=self._device), set[int]()
        texts = [each._replace(value=each.value.text) for each in documents.values()]
        together = max(_SCORES_AT_ONCE // len(self._queries) // self.params.batch_size, 1)
        for batches in batched(self._counted(self.model.embed(texts, self._document_prefix)), together):
            block = [documents[each.number] for batch in batches for each in batch.samples]
            with on_out_of_memory(f"Out of memory on {self._device}; take fewer queries with `limit`"):
                best = best_of(best, self._keys(block, np.concatenate([batch.vectors for batch in batches])))
            flags = (flag for batch in batches for flag in batch.truncated)
            were_cut |= {each.number for each, flag in zip(block, flags, strict=True) if flag}
        listed = [
            {"number": number, "id": name, "beginning": _beginning(value.text), "truncated": number in were_cut}
            for number, name, value in documents.values()
        ]
        rank, name = self.context.rank, f"{min(documents):010d}"
        rank.save_artifact(_KEYS + name, best.cpu().numpy().astype("<i8").tobytes())
        rank.save_artifact(_DOCUMENTS + name, to_parquet(pa.Table.from_pylist(listed)))
        yield Predicted(list(documents.values()), {})

    def preprocessing(self) -> dict[str, Any]:
        prefixes = {"query_prefix": self._query_prefix, "document_prefix": self._document_prefix}
        return self.model.facts.preprocessing | prefixes | {"similarity": self.model.similarity}

    def reduce(self) -> pa.Table:
        best = torch.empty(len(self._queries), 0, dtype=torch.int64)
        for stored in self._taken(_KEYS):
            best = best_of(best, torch.tensor(np.frombuffer(stored, "<i8")).view(len(best), -1))
        scores, numbers = unpacked(best.numpy())
        ids = self._ids_of(np.unique(numbers))
        rows = []
        for query, keys, own_scores, own in zip(self._queries, best.numpy(), scores, numbers, strict=True):
            pairs = zip(
                own_scores[keys != NONE].tolist(), map(ids.__getitem__, own[keys != NONE].tolist()), strict=True
            )
            rows.append(self._row(query, sorted(pairs, reverse=True)))  # as trec_eval orders equal scores
        table = pa.table({name: pa.array([row[name] for row in rows], _TYPES.get(name)) for name in rows[0]})
        if self.params.has_labels:
            return table
        return table.append_column(TRUNCATED, pa.array([self._truncated, *[0] * (len(table) - 1)]))

    def summarize(self, scores: Scores) -> Summary:
        return Summary(report=self._report(scores), truncated=self._truncated)

    @cached_property
    def _query_vectors(self) -> torch.Tensor:
        """Every rank embeds all queries, in the same batches."""
        texts = [Prepared(row, f"the query {each.id}", each.text) for row, each in enumerate(self._queries)]
        vectors: dict[int, np.ndarray] = {}
        for batch in self.model.embed(texts, self._query_prefix):
            vectors |= {each.number: vector for each, vector in zip(batch.samples, batch.vectors, strict=True)}
            self.context.rank.meter.beat()
        return torch.from_numpy(np.stack([vectors[row] for row in range(len(texts))])).to(self._device)

    def _counted(self, batches: Iterable[Embedded]) -> Iterator[Embedded]:
        for batch in batches:
            self.context.rank.meter.advance(len(batch.samples))
            yield batch

    def _keys(self, documents: Sequence[Prepared], vectors: np.ndarray) -> torch.Tensor:
        scores = similarities(self._query_vectors, torch.from_numpy(vectors).to(self._device), self.model.similarity)
        keys = keys_of(scores, torch.tensor([each.number for each in documents], device=self._device))
        for column, document in enumerate(documents):
            if document.value.own_query is not None:
                keys[document.value.own_query, column] = NONE
        return keys

    def _taken(self, folder: str) -> Iterator[bytes]:
        """Yield what the units stored there, which is then no artifact of the job."""
        rank = self.context.rank
        for name in [name for name in rank.artifacts if name.startswith(folder)]:
            rank.meter.beat()
            yield rank.storage.get(rank.artifacts.pop(name).key)

    def _ids_of(self, numbers: np.ndarray) -> dict[int, str]:
        ids, found = {}, pa.array(numbers)
        judged = pa.array({key for query in self._queries for key in query.grades}, pa.string())
        for table in map(from_parquet, self._taken(_DOCUMENTS)):
            self._truncated += pc.sum(table["truncated"]).as_py()
            for row in table.filter(
                pc.or_(pc.is_in(table["number"], found), pc.is_in(table["id"], judged))
            ).to_pylist():
                ids[row["number"]], self._beginnings[row["id"]] = row["id"], row["beginning"]
        return ids

    def _row(self, query: Query, found: Sequence[tuple[float, str]]) -> dict[str, Any]:
        ranking = [key for _, key in found]
        sample_hash = content_hash(query.grades, {"input": query.text, CORPUS: self.context.contents.pinned[CORPUS]})
        row = {"index": query.number, "sample": query.id, "sample_hash": sample_hash}
        answers = {"ranking": ranking, "scores": [score for score, _ in found]}
        if not self.params.has_labels:
            return row | {"query_id": query.id} | answers
        relevant = sorted((key for key, grade in query.grades.items() if grade > 0), key=lambda key: -query.grades[key])
        first = next(iter(ranking), "")
        verdict = {"query": query.text, "prediction": first, "correct": first in relevant, "relevant": relevant}
        return row | verdict | measures(ranking, query.grades) | answers

    def _report(self, scores: Scores) -> Iterator[Block]:
        _, documents = self.context.contents.pinned[CORPUS]
        yield Table("Searched", [("queries", exact(len(self._queries))), ("documents", exact(documents))])
        badness = 1 - scores.table["ndcg@10"].to_numpy()
        passages = [self._passage(scores.row(row)) for row in scores.worst(badness)]
        yield Passages("Worst queries", passages, note="Those with the lowest nDCG@10, and their first documents.")

    def _passage(self, row: dict[str, Any]) -> Passage:
        ranking, relevant = row["ranking"], row["relevant"]
        lines = {
            f"Rank {rank}": [Phrase(self._beginnings[key], "right" if key in relevant else "wrong", key)]
            for rank, key in enumerate(ranking[:_SHOWN_DOCUMENTS], 1)
        }
        for key in [key for key in relevant if key not in ranking[:_SHOWN_DOCUMENTS]][:1]:
            place = f"rank {ranking.index(key) + 1}" if key in ranking else "not found"
            lines[f"Relevant, {place}"] = [Phrase(self._beginnings.get(key, "Not in the corpus"), "missed", key)]
        return Passage(f"#{row['index']} {_beginning(row['query'])} (nDCG@10 {row['ndcg@10']:.2f})", lines)


def _beginning(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
