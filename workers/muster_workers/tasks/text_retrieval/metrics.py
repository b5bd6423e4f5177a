"""The measures of one query's ranking, as trec_eval defines them. Each metric is their mean."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from muster_workers.interfaces.task_metrics import Answer, TaskMetrics

_TOP = 10


class RetrievalMetrics(TaskMetrics):
    advice_on_different_data = "The two must have the same corpus and the same qrels"

    def answer_columns(self, schema: pa.Schema) -> list[str]:
        return ["relevant", "prediction"]

    def answer(self, row: dict[str, Any], verdict: str) -> Answer:
        return Answer(", ".join(row["relevant"]), str(row["prediction"]))


def measures(ranking: Sequence[str], grades: Mapping[str, int]) -> dict[str, float]:
    """A document is relevant if its grade is above 0, and its gain is that grade."""
    gains = [max(grades.get(key, 0), 0) for key in ranking]
    ideal = sorted((grade for grade in grades.values() if grade > 0), reverse=True)
    hits = [rank for rank, gain in enumerate(gains[:_TOP], 1) if gain]
    return {
        "ndcg@10": _discounted(gains) / (_discounted(ideal) or 1),
        "map@10": sum(found / rank for found, rank in enumerate(hits, 1)) / (len(ideal) or 1),
        "mrr@10": 1 / hits[0] if hits else 0.0,
        "recall@100": sum(map(bool, gains)) / (len(ideal) or 1),
    }


def _discounted(gains: Sequence[int]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains[:_TOP], 1))
