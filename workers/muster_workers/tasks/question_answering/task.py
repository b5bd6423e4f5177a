from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from muster.wire.tasks.question_answering import AnswerArgs
from muster_workers.base.blocks import Block, Mark, Passage, Passages, Phrase
from muster_workers.data.cell_refs import Unreadable
from muster_workers.interfaces.samples import Sample, as_text
from muster_workers.interfaces.task import TRUNCATED, Columns, Predicted, Scores, Summary, Task, columns_of
from muster_workers.metrics.answers import overlap, words_of
from muster_workers.models.capabilities import AnswerExtractor, Prepared, Span
from muster_workers.tasks.question_answering.listing import HAS_UNANSWERABLE, AnswerLister

_SCHEMA = pa.schema({"prediction": pa.string(), "start": pa.int64(), "end": pa.int64(), "score": pa.float64()})
_CHARACTERS_AROUND = 160


class _Asked(NamedTuple):
    context: str
    encoded: object


class QuestionAnswering(Task[AnswerExtractor]):
    lister = AnswerLister
    args: AnswerArgs

    def prepare(self, sample: Sample) -> _Asked:
        context = as_text(sample.cells["input_pair"])
        return _Asked(context, self.model.encode(as_text(sample.cells["input"]), context))

    def predict(self, samples: Iterable[Prepared]) -> Iterator[Predicted]:
        asked = list(samples)
        encoded = [each._replace(value=each.value.encoded) for each in asked]
        spans = self.model.extract(encoded, self.args.max_answer_tokens)
        rows = [self._answer(each.value.context, span) for each, span in zip(asked, spans, strict=True)]
        yield Predicted(asked, columns_of(rows, _SCHEMA), [span.truncated for span in spans])

    def outputs(self, predicted: Predicted) -> Columns:
        return {**predicted.columns, TRUNCATED: predicted.details}

    def preprocessing(self) -> dict[str, Any]:
        own = {"max_answer_tokens": self.args.max_answer_tokens, "no_answer": self._may_abstain}
        return self.model.facts.preprocessing | own

    def read_label(self, sample: Sample) -> list[str]:
        if self.args.no_answer and sample.label in ("", None):  # as a spreadsheet says it
            return []
        if not isinstance(answers := super().read_label(sample), list):
            raise Unreadable("its label is neither a text nor a list of answers; JSON Lines and Parquet can hold those")
        return list(map(as_text, answers))

    def score(self, predicted: Predicted, labels: Sequence[list[str]]) -> Columns:
        given = [words_of(answer) for answer in predicted.columns["prediction"].to_pylist()]
        right = [list(filter(None, map(words_of, answers))) or [[]] for answers in labels]
        return {
            "label": pa.array(labels, pa.list_(pa.string())),
            **predicted.columns,
            "exact_match": [own in answers for own, answers in zip(given, right, strict=True)],
            "f1": [max(overlap(own, each) for each in answers) for own, answers in zip(given, right, strict=True)],
            "truncated": predicted.details,
        }

    def summarize(self, scores: Scores) -> Summary:
        return Summary(report=_worst(scores), truncated=pc.sum(scores.table["truncated"]).as_py())

    @property
    def _may_abstain(self) -> bool:
        return HAS_UNANSWERABLE in self.context.contents.pinned if self.args.no_answer is None else self.args.no_answer

    def _answer(self, context: str, span: Span) -> dict[str, Any]:
        if self._may_abstain and span.margin < 0:
            return {"prediction": ""}
        text = context[span.start : span.end]
        start = span.start + len(text) - len(text.lstrip())  # SentencePiece counts the space before a word.
        return {"prediction": text.lstrip(), "start": start, "end": span.end, "score": span.score}


def _worst(scores: Scores) -> Iterator[Block]:
    f1, confidence = (scores.table[name].fill_null(0).to_numpy() for name in ("f1", "score"))
    rows, passages = scores.worst((1 - f1) * (1 + confidence)), []
    for row, sample in zip(map(scores.row, rows), scores.fetch(rows), strict=True):
        context, right = as_text(sample.cells["input_pair"]), next(iter(row["label"]), "")
        lines = {
            "Label": _within(context, right, context.find(right), "missed"),
            "Prediction": _within(context, row["prediction"], row["start"] or 0, "wrong"),
        }
        passages.append(Passage(f"{as_text(sample.cells['input'])[:500]} (F1 {row['f1']:.2f}, {sample.name})", lines))
    yield Passages("Worst mistakes", passages, note="The surest answers with the lowest F1, each in its context.")


def _within(context: str, answer: str, start: int, mark: Mark) -> list[Phrase]:
    if not answer or start < 0:
        return [Phrase(answer or "no answer", mark)]
    end = start + len(answer)
    first, last = max(start - _CHARACTERS_AROUND, 0), end + _CHARACTERS_AROUND
    before, after = "..." * (first > 0) + context[first:start], context[end:last] + "..." * (last < len(context))
    return [Phrase(before), Phrase(answer, mark), Phrase(after)]
