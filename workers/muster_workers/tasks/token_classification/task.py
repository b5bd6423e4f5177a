from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from muster.wire.base import suggestion
from muster.wire.tasks.token_classification import TaggingArgs
from muster_workers.base.blocks import Block, Mark, Passage, Passages, Phrase, Table
from muster_workers.base.failures import BadInput
from muster_workers.data.cell_refs import Unreadable
from muster_workers.interfaces.samples import Sample, as_text
from muster_workers.interfaces.task import Columns, Predicted, Scores, Summary, Task, TaskContext, columns_of
from muster_workers.models.capabilities import Prepared, TokenClassifier
from muster_workers.tasks.classification.labels import check_class_count
from muster_workers.tasks.token_classification.entities import OUTSIDE, Entity, entities_in, types_in
from muster_workers.tasks.token_classification.listing import SentenceLister, words_in
from muster_workers.tasks.token_classification.metrics import COUNTS
from muster_workers.tasks.token_classification.tags import translated

_TEXTS = pa.list_(pa.string())
_ENTITY = pa.struct({"type": pa.string(), "start": pa.int32(), "end": pa.int32(), "text": pa.string()})
_OUTPUTS = pa.schema({"words": _TEXTS, "tags": _TEXTS, "entities": pa.list_(_ENTITY)})
_SCORES = pa.schema(
    {"label": pa.string(), "prediction": pa.string(), "correct": pa.bool_()}
    | dict.fromkeys(COUNTS, pa.int64())
    | dict.fromkeys(("words", "label_tags", "tags"), _TEXTS)
)
_MOST_WORDS_SHOWN = 200


class _Sentence(NamedTuple):
    words: list[str]
    encoded: object


class TokenClassification(Task[TokenClassifier]):
    lister = SentenceLister
    args: TaggingArgs

    def __init__(self, model: TokenClassifier, context: TaskContext) -> None:
        super().__init__(model, context)
        check_class_count(context.classes, len(model.classes))
        self._classes = context.classes or model.classes
        self._tags: dict[str, str] = {}
        if self.params.has_labels:
            labels, label_map = context.contents.labels, self.params.label_map
            self._tags = translated(labels, self._classes, label_map, share_numbers=bool(context.classes))
        known = types_in([*self._classes, *self._tags.values()])
        for name in (each for each in self.args.types or () if each not in known):
            raise BadInput(f"Neither the model nor the data has the type {name!r}{suggestion(name, known)}")

    def prepare(self, sample: Sample) -> _Sentence:
        words = _words(sample)
        return _Sentence(words, self.model.encode(words))

    def predict(self, samples: Iterable[Prepared]) -> Iterator[Predicted]:
        sentences = list(samples)
        found = self.model.classify([each._replace(value=each.value.encoded) for each in sentences])
        tags = [[OUTSIDE if index is None else self._classes[index] for index in own] for own in found]
        yield Predicted(sentences, {}, tags)

    def outputs(self, predicted: Predicted) -> Columns:
        rows = []
        for (_, _, (words, _)), tags in zip(predicted.samples, predicted.details, strict=True):
            entities = [each._asdict() | {"text": _text_of(each, words)} for each in self._entities(tags)]
            rows.append({"words": words, "tags": tags, "entities": entities})
        return columns_of(rows, _OUTPUTS)

    def preprocessing(self) -> dict[str, Any]:
        return self.model.facts.preprocessing | {"tag_of_a_word": "its first token's"}

    def read_label(self, sample: Sample) -> list[str]:
        if not isinstance(tags := super().read_label(sample), list) or not self._tags.keys() >= set(tags):
            raise Unreadable("its label is not a list of tags")
        if len(tags) != (words := len(_words(sample))):
            raise Unreadable(f"it has {words:,} words, but {len(tags):,} tags")
        return [self._tags[tag] for tag in tags]

    def score(self, predicted: Predicted, labels: Sequence[list[str]]) -> Columns:
        rows = []
        for (_, _, (words, _)), tags, label in zip(predicted.samples, predicted.details, labels, strict=True):
            ours, theirs = self._entities(tags), self._entities(label)
            counts = dict(zip(COUNTS, (len({*ours} & {*theirs}), len(ours), len(theirs)), strict=True))
            spelt = {"label": _spelt(theirs, words), "prediction": _spelt(ours, words), "correct": ours == theirs}
            rows.append(spelt | counts | {"words": words, "label_tags": label, "tags": tags})
        return columns_of(rows, _SCORES)

    def summarize(self, scores: Scores) -> Summary:
        right, predicted, labelled = Counter[str](), Counter[str](), Counter[str]()
        for tags, label in zip(scores.table["tags"], scores.table["label_tags"], strict=True):
            ours, theirs = ({*self._entities(each.as_py())} for each in (tags, label))
            for counter, entities in ((right, ours & theirs), (predicted, ours), (labelled, theirs)):
                counter.update(each.type for each in entities)
        rows = [
            (name, labelled[name], predicted[name], *_shares(right[name], predicted[name], labelled[name]))
            for name in sorted(labelled | predicted, key=lambda name: (-labelled[name], name))
        ]
        by_type = Table("By type", rows, ["Type", "Labelled", "Predicted", "Precision", "Recall", "F1"])
        warnings = []
        if extra := sorted(predicted.keys() - labelled.keys()):
            warnings.append(f"The data has no {extra[:10]}, so each that is predicted is wrong; see `task_args.types`")
        if unknown := sorted(labelled.keys() - types_in(self._classes)):
            warnings.append(
                f"The model has no {unknown[:10]}, so each is missed; see `label_map` and `task_args.types`"
            )
        return Summary(report=[by_type, self._worst(scores)], warnings=warnings)

    def _entities(self, tags: Sequence[str]) -> list[Entity]:
        found = entities_in(tags, joins_bare_tags=OUTSIDE in self._classes)
        return [each for each in found if each.type in self.args.types] if self.args.types else found

    def _worst(self, scores: Scores) -> Block:
        right, predicted, labelled = (scores.table[name].to_numpy() for name in COUNTS)
        rows, passages = scores.worst(predicted + labelled - 2 * right), []
        for row, sample in zip(map(scores.row, rows), scores.fetch(rows), strict=True):
            ours, theirs = self._entities(row["tags"]), self._entities(row["label_tags"])
            lines = {
                "Label": list(_marked(row["words"], theirs, ours, "missed")),
                "Prediction": list(_marked(row["words"], ours, theirs, "wrong")),
            }
            passages.append(Passage(f"#{sample.number} {sample.name}", lines))
        note = "The sentences with the most mistakes. Green is right, blue was missed, and red is wrong."
        return Passages("Worst mistakes", passages, note=note)


def _words(sample: Sample) -> list[str]:
    words = words_in(cell) if isinstance(cell := sample.cells["input"], str) else cell  # A file is read only now.
    if not isinstance(words, list) or not words:
        raise Unreadable("it has no words")
    return list(map(as_text, words))


def _text_of(entity: Entity, words: Sequence[str]) -> str:
    return " ".join(words[entity.start : entity.end])


def _spelt(entities: Sequence[Entity], words: Sequence[str]) -> str:
    return ", ".join(f"{_text_of(each, words)} ({each.type})" for each in entities)


def _shares(right: int, predicted: int, labelled: int) -> list[float | None]:
    ratios = ((right, predicted), (right, labelled), (2 * right, predicted + labelled))
    return [above / below if below else None for above, below in ratios]


def _marked(words: Sequence[str], own: Sequence[Entity], others: Sequence[Entity], mark: Mark) -> Iterator[Phrase]:
    done = 0
    for entity in (each for each in own if each.end <= _MOST_WORDS_SHOWN):
        yield Phrase(" ".join(["", *words[done : entity.start], ""]))
        yield Phrase(_text_of(entity, words), "right" if entity in others else mark, entity.type)
        done = entity.end
    yield Phrase(" ".join(["", *words[done:_MOST_WORDS_SHOWN], *["..."] * (len(words) > _MOST_WORDS_SHOWN)]))
