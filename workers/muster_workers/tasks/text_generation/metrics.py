"""Each metric is the mean of its column, except those that are computed over the whole corpus."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from muster.wire.kinds.evaluate import EvaluateResult
from muster.wire.tasks.text_generation import PASS_AT
from muster_workers.interfaces.task_metrics import TextMetrics, mean_of
from muster_workers.metrics.base import Metric
from muster_workers.metrics.bounds import Array
from muster_workers.metrics.corpus import CorpusScore

if TYPE_CHECKING:
    from muster_workers.tasks.text_generation.corpus import CorpusMetric

CORPUS_METRICS = ("bleu", "chrf")
STATISTICS = "_statistics"
"""What follows a corpus metric's name in that of its column."""


class GenerationMetrics(TextMetrics):
    advice_on_different_data = "Two prompts can be compared if their templates read the same columns"

    def columns(self, schema: pa.Schema) -> list[str]:
        known = self.spec.metrics
        return [name for name in schema.names if name.removesuffix(STATISTICS) in known or PASS_AT.fullmatch(name)]

    def metrics(self, table: pa.Table, counts: Array) -> dict[str, Metric]:
        found: dict[str, Metric] = {}
        for column in self.columns(table.schema):
            if (name := column.removesuffix(STATISTICS)) in CORPUS_METRICS:
                found[name] = CorpusScore(np.stack(table[column].to_numpy()), counts, corpus_metric(name).score_of)
            else:
                found[name] = mean_of(table[column], counts)
        return found

    def method(self, result: EvaluateResult, task_args: Mapping[str, object]) -> dict[str, object]:
        own = {name: value for name, value in task_args.items() if name not in ("metrics", "judge")}
        if isinstance(judge := task_args.get("judge"), dict):
            own |= {f"judge.{name}": value for name, value in judge.items() if name != "endpoint"}
        return super().method(result, own)


def corpus_metric(name: str) -> "CorpusMetric":
    from muster_workers.tasks.text_generation.corpus import BY_NAME  # `make gpu` runs without sacreBLEU.

    return BY_NAME[name]
