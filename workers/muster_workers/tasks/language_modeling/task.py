"""Each sample is a document, and each of its tokens is scored exactly once."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, cast

import pyarrow as pa
import pyarrow.compute as pc

from muster.wire.base import Document
from muster.wire.kinds.evaluate import Perplexity
from muster_workers.base.blocks import Table
from muster_workers.base.numbers import exact
from muster_workers.data.records import Source
from muster_workers.interfaces.listing import SampleLister
from muster_workers.interfaces.samples import Sample, as_text
from muster_workers.interfaces.task import Predicted, Scores, Summary, Task, as_64_bits, columns_of
from muster_workers.metrics.intervals import Estimate
from muster_workers.models.capabilities import Likelihoods, LogLikelihood, Prepared

_TOKENS_OF_ONE_SAMPLE = 128
_SCHEMA = pa.schema(
    dict.fromkeys(("score", "log_likelihood"), pa.float64()) | dict.fromkeys(("tokens", "words", "bytes"), pa.int64())
)


class DocumentLister(SampleLister):
    @property
    def document(self) -> Document | None:
        return self.params.parsed_task_args().document if self.params.columns.input in (None, "text") else None

    def describe(self, source: Source, positions: Mapping[str, int]) -> None:
        super().describe(source, positions)
        if (asked := self.params.task_args.get("document", source.row_is)) != source.row_is:
            self.warnings.append(f"`document` is only for plain text, so each {source.row_is} is one, not each {asked}")

    def weight(self, tokens: int) -> int:
        return max(tokens // _TOKENS_OF_ONE_SAMPLE, 1)


class _Document(NamedTuple):
    request: object
    sizes: dict[str, int]


class LanguageModeling(Task[LogLikelihood]):
    lister = DocumentLister

    _latest_sizes: tuple[int, dict[str, int]] = -1, {}
    """By the sample's number. A rank often gets several parts of one long document in a row, and counts it once."""

    def prepare(self, sample: Sample) -> _Document:
        text = as_text(sample.cells["input"])
        if self._latest_sizes[0] != sample.number:
            self._latest_sizes = sample.number, {"words": len(text.split()), "bytes": len(text.encode())}
        return _Document(self.model.document_request(text, sample.part), self._latest_sizes[1])

    def predict(self, samples: Iterable[Prepared]) -> Iterator[Predicted]:
        documents = list(samples)
        answers = self.model.log_likelihoods([each._replace(value=each.value.request) for each in documents])
        rows = [
            each.value.sizes | _scores(answer.values, answer.tokens)
            for each, answer in zip(documents, cast(list[Likelihoods], answers), strict=True)  # Only servers refuse.
        ]
        yield Predicted(documents, columns_of(rows, _SCHEMA))

    def summarize(self, scores: Scores) -> Summary:
        counts = {name: pc.sum(scores.table[name]).as_py() for name in ("tokens", "words", "bytes")}
        measured_over = Perplexity(
            unit=self.context.contents.row_is, documents=len(scores.table), **self.model.windowing._asdict(), **counts
        )

        def tokens_in(column: pa.ChunkedArray) -> dict[str, Estimate]:
            return {"tokens": Estimate(tokens := pc.sum(column).as_py(), (tokens, tokens))}

        return Summary(
            report=[Table("Measured over", [(name, exact(value)) for name, value in measured_over])],
            estimates=tokens_in(scores.table["tokens"]),
            estimates_on=lambda rows: tokens_in(scores.table["tokens"].take(rows)),
            fields={"language_modeling": measured_over},
        )

    def summary_columns(self, schema: pa.Schema) -> list[str]:
        return []

    def hashed(self, table: pa.Table) -> Iterator[bytes]:
        return as_64_bits(table, "index", "tokens", "log_likelihood")

    def join_parts(self, rows: pa.Table) -> pa.Table:
        documents = []
        for _, run in groupby(rows.to_pylist(), itemgetter("index")):
            parts = list(run)
            values, tokens = [part["log_likelihood"] for part in parts], sum(part["tokens"] for part in parts)
            documents.append(parts[0] | _scores(values, tokens))
        return pa.Table.from_pylist(documents, rows.schema)

    def published(self, rows: pa.Table) -> pa.Table:
        """Add the two columns that the classifiers' predictions have, though a document has no use for them."""
        nothing = pa.nulls(len(rows), pa.int64())
        return rows.add_column(1, "label", nothing).add_column(2, "prediction", nothing)


def _scores(log_likelihoods: Iterable[float], tokens: int) -> dict[str, Any]:
    total = math.fsum(log_likelihoods)
    return {"log_likelihood": total, "tokens": tokens, "score": math.exp(total / tokens) if tokens else None}
