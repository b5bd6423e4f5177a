"""What the tasks that give each sample one class share."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from muster_workers.base.blocks import Block
from muster_workers.data.parquet import to_parquet
from muster_workers.interfaces.labels import is_unlabelled, unlabelled
from muster_workers.interfaces.samples import Sample
from muster_workers.interfaces.task import TRUNCATED, Columns, Predicted, Scores, Summary, Task, as_64_bits
from muster_workers.models.capabilities import Classifier, Prepared
from muster_workers.tasks.classification import mistakes, report
from muster_workers.tasks.classification.confusion import Confusion
from muster_workers.tasks.classification.labels import Matching, check_class_count, match_labels
from muster_workers.tasks.classification.metrics import CLASS_COUNT, TOP

CONVERTED = "_from_probabilities"

_MOST_CLASSES_IN_A_RESULT = 20
_UNPUBLISHED = [CLASS_COUNT, "_like_probabilities", CONVERTED]


class Classification(Task[Classifier]):
    _matching: Matching | None = None

    @abstractmethod
    def show(self, worst: Sequence[mistakes.Mistake]) -> Iterator[Block]:
        """Save the worst mistakes as artifacts, and return their part of the report."""

    def predict(self, samples: Iterable[Prepared]) -> Iterator[Predicted]:
        for batch in self.model.classify(samples):
            yield Predicted(batch.samples, predictions_of(torch.from_numpy(batch.logits)), batch)

    def outputs(self, predicted: Predicted) -> Columns:
        columns, names = {**predicted.columns, TRUNCATED: predicted.details.truncated}, self._classes
        check_class_count(names, predicted.details.logits.shape[1])
        return columns | ({"prediction_name": pa.array(names).take(columns["prediction"])} if names else {})

    def read_label(self, sample: Sample) -> str:
        if is_unlabelled(sample.label, self.params.label_map, self._classes):
            raise unlabelled(sample.label)
        return str(sample.label)

    def score(self, predicted: Predicted, labels: Sequence[str]) -> Columns:
        batch = predicted.details
        class_of = self._matched(batch.logits.shape[1]).class_of
        truth = [class_of[label] for label in labels]
        return {
            "label": truth,
            **predicted.columns,
            **scores_of(torch.from_numpy(batch.logits), truth),
            "truncated": batch.truncated,
            CONVERTED: [batch.from_probabilities] * len(labels),
        }

    def summarize(self, scores: Scores) -> Summary:
        table, names, save = scores.table, self._classes, self.context.rank.save_artifact
        class_count = pc.max(table[CLASS_COUNT]).as_py()
        confusion = Confusion(table["label"].to_numpy(), table["prediction"].to_numpy(), class_count, names)
        per_class = confusion.per_class()
        save("classes.parquet", to_parquet(per_class))
        save("confusion.parquet", to_parquet(confusion.cells()))
        name_of = names.__getitem__ if names else str
        worst = self.show(mistakes.worst(scores, lambda _, index: name_of(index)))
        summary = Summary(
            report=chain(report.confusions(confusion, name_of), worst),
            warnings=[*self._matched(class_count).warnings],
            truncated=pc.sum(table["truncated"]).as_py(),
        )
        if class_count <= _MOST_CLASSES_IN_A_RESULT:
            summary.fields = {"per_class": per_class.to_pylist(), "confusion_matrix": confusion.matrix()}
        if pc.any(table[CONVERTED]).as_py():
            summary.warnings.append("The model gives probabilities, not logits, so they were converted to logits")
        elif pc.all(table["_like_probabilities"]).as_py():
            summary.warnings.append(
                "The model's outputs were scored as logits, but all look like probabilities, though no softmax or "
                "sigmoid gives them. If they are, the metrics are off; have the model return logits"
            )
        return summary

    def summary_columns(self, schema: pa.Schema) -> list[str]:
        return ["score", "truncated", *_UNPUBLISHED]

    def hashed(self, table: pa.Table) -> Iterator[bytes]:
        return as_64_bits(table, "index", "label", "prediction", "score")

    def published(self, rows: pa.Table) -> pa.Table:
        rows = rows.drop_columns(_UNPUBLISHED)
        for column in ("label", "prediction") if self._classes else ():
            rows = rows.append_column(f"{column}_name", pa.array(self._classes).take(rows[column]))
        return rows

    @property
    def _classes(self) -> list[str] | None:
        return self.context.classes or self.model.classes

    def _matched(self, class_count: int) -> Matching:
        """Match the labels to the classes once. Only the model's first output tells how many it has."""
        if self._matching is None:
            contents = self.context.contents
            self._matching = match_labels(
                contents.labels,
                self._classes,
                class_count,
                self.params.label_map,
                contents.data_classes,
                limit_advice=self.context.limit_advice,
            )
        return self._matching


def predictions_of(logits: torch.Tensor) -> dict[str, Any]:
    """Return each row's likeliest class and its probability. Among equal logits the lower class wins."""
    return {"prediction": logits.argmax(dim=1).numpy(), "score": logits.log_softmax(dim=1).amax(dim=1).exp().numpy()}


def scores_of(logits: torch.Tensor, labels: Sequence[int]) -> dict[str, Any]:
    """Return what the metrics need of float64 logits, so that those need not be stored."""
    truth, classes = torch.tensor(labels)[:, None], logits.size(1)
    log_probabilities, own = logits.log_softmax(dim=1), logits.gather(1, truth)
    sums_to_one = (logits.sum(dim=1) - 1).abs() < 0.01
    is_one_share = (logits[:, 0] == 0) & (logits[:, 1] <= 1) & (classes == 2)  # as a single output is widened
    columns = {
        "loss": -log_probabilities.gather(1, truth)[:, 0],
        CLASS_COUNT: torch.full([len(logits)], classes, dtype=torch.int32),
        "_like_probabilities": (logits >= 0).all(dim=1) & (sums_to_one | is_one_share),
    }
    if classes > TOP:  # otherwise every label is among the top five
        ahead = (logits > own) | ((logits == own) & (torch.arange(classes) < truth))
        columns["label_rank"] = ahead.sum(dim=1).int()
    if classes == 2:  # ranks samples as the probability of class 1 does, but never rounds to a tie at 1.0
        columns["margin"] = logits[:, 1] - logits[:, 0]
    return {name: column.numpy() for name, column in columns.items()}
