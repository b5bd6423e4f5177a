"""All clips' errors over all their words, or their characters. That is not the mean of the clips' own rates."""

import math

import pyarrow as pa

from muster_workers.interfaces.task_metrics import TextMetrics
from muster_workers.metrics.base import Metric
from muster_workers.metrics.bounds import Array
from muster_workers.metrics.corpus import CountRatio

_COUNTS = {"wer": ("word_errors", "words"), "cer": ("character_errors", "characters")}


class ErrorRates(TextMetrics):
    def columns(self, schema: pa.Schema) -> list[str]:
        return [name for pair in _COUNTS.values() for name in pair]

    def metrics(self, table: pa.Table, counts: Array) -> dict[str, Metric]:
        return {
            name: CountRatio(table[errors].to_numpy(), table[length].to_numpy(), counts, math.inf)
            for name, (errors, length) in _COUNTS.items()
        }
