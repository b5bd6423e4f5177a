"""Precision, recall and F1 over all entities. One is right if its type and both its ends are."""

from typing import Any

import pyarrow as pa

from muster_workers.interfaces.task_metrics import Answer, TaskMetrics
from muster_workers.metrics.base import Metric
from muster_workers.metrics.bounds import Array
from muster_workers.metrics.corpus import CountRatio

COUNTS = ("right_entities", "predicted_entities", "labelled_entities")


class EntityMetrics(TaskMetrics):
    def columns(self, schema: pa.Schema) -> list[str]:
        return list(COUNTS)

    def metrics(self, table: pa.Table, counts: Array) -> dict[str, Metric]:
        right, predicted, labelled = (table[name].to_numpy() for name in COUNTS)
        return {
            "precision": CountRatio(right, predicted, counts),
            "recall": CountRatio(right, labelled, counts),
            "f1": CountRatio(2 * right, predicted + labelled, counts),
        }

    def answer_columns(self, schema: pa.Schema) -> list[str]:
        return ["label", "prediction"]

    def answer(self, row: dict[str, Any], verdict: str) -> Answer:
        return Answer(row["label"], row["prediction"])
