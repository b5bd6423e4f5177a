"""Each metric, as a function of which samples are drawn. Drawing each once gives the metric itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array = NDArray[Any]

Metric = Callable[[Array], Array]
"""From sample numbers of shape (draws, samples) to a value for each draw, which is NaN where it is undefined."""

OWN_COLUMNS = ("index", "sample", "sample_hash")
"""Those that `predictions.parquet` has whatever the task."""

_NEEDED = ("label", "prediction", "label_rank", "loss", "margin", "normalized_prediction")
_NEEDED_FOR_LANGUAGE = ("log_likelihood", "tokens", "words", "bytes")


@dataclass(frozen=True)
class Share:
    """Of the samples for which something holds."""

    holds: Array

    def __call__(self, rows: Array) -> Array:
        return np.asarray(self.holds[rows].mean(axis=1))


def needed_columns(task: str, schema: pa.Schema) -> list[str]:
    if task == "custom":
        tests = (pa.types.is_boolean, pa.types.is_integer, pa.types.is_floating)
        return [each.name for each in schema if each.name not in OWN_COLUMNS and any(test(each.type) for test in tests)]
    return [name for name in schema.names if name in (_NEEDED_FOR_LANGUAGE if task == "language-modeling" else _NEEDED)]


def metrics_of(task: str, table: pa.Table) -> dict[str, Metric]:
    """`table` has the task's `needed_columns`."""
    if task == "custom":
        return {name: _average(table[name]) for name in needed_columns(task, table.schema)}
    columns = {name: table[name].to_numpy() for name in needed_columns(task, table.schema)}
    if task == "language-modeling":
        return _of_language(columns)
    label, prediction = columns["label"], columns["prediction"]
    found: dict[str, Metric] = {"accuracy": Share(label == prediction)}
    if task == "multiple-choice":
        found["normalized_accuracy"] = Share(label == columns["normalized_prediction"])
    else:
        found |= {"top5_accuracy": Share(columns["label_rank"] < 5), "macro_f1": partial(_macro_f1, label, prediction)}
    found["log_loss"] = lambda rows: columns["loss"][rows].mean(axis=1)
    if "margin" in columns:
        found["roc_auc"] = partial(_roc_auc, label, np.unique(columns["margin"], return_inverse=True)[1])
    return found


def _of_language(columns: Mapping[str, Array]) -> dict[str, Metric]:
    def nats_for_each(unit: str, rows: Array) -> Array:
        return np.asarray(-columns["log_likelihood"][rows].sum(axis=1) / columns[unit][rows].sum(axis=1))

    return {
        "token_perplexity": lambda rows: np.exp(nats_for_each("tokens", rows)),
        "word_perplexity": lambda rows: np.exp(nats_for_each("words", rows)),
        "bits_per_byte": lambda rows: nats_for_each("bytes", rows) / np.log(2),
    }


def _average(column: pa.ChunkedArray) -> Metric:
    """Samples without a value are left out."""
    if pa.types.is_boolean(column.type) and not column.null_count:
        return Share(column.to_numpy())
    values, known = column.cast(pa.float64(), safe=False).fill_null(0).to_numpy(), column.is_valid().to_numpy()
    return lambda rows: values[rows].sum(axis=1) / known[rows].sum(axis=1)


def _macro_f1(label: Array, prediction: Array, rows: Array) -> Array:
    """Over the classes that occur as a label or a prediction."""
    classes = int(max(label.max(), prediction.max())) + 1
    first_bin = np.arange(len(rows))[:, None] * classes
    labels, predictions = label[rows] + first_bin, prediction[rows] + first_bin

    def count(bins: Array) -> Array:
        return np.bincount(bins.ravel(), minlength=len(rows) * classes).reshape(len(rows), classes)

    occurrences = count(labels) + count(predictions)
    f1 = 2 * count(labels[labels == predictions]) / np.maximum(occurrences, 1)
    return np.asarray(f1.sum(axis=1) / (occurrences > 0).sum(axis=1))


def _roc_auc(label: Array, rank: Array, rows: Array) -> Array:
    """The chance that a positive sample ranks above a negative one. A tie is won in one order and lost in the other."""
    wins = 0
    for positives_last in (1, 0):
        in_order = np.sort((2 * rank + (label == positives_last))[rows], axis=1)
        positive = (in_order & 1) == positives_last
        wins += (np.cumsum(~positive, axis=1) * positive).sum(axis=1)
    positives = label[rows].sum(axis=1)
    return np.asarray(wins / (2 * positives * (rows.shape[1] - positives)))
