"""Which way each metric is better, and which one stands for a result."""

import re
from collections.abc import Iterable, Mapping

from muster.wire.specs import Direction, TaskSpec

_USUAL_NAMES: dict[Direction, str] = {
    "higher": "acc accuracy ap auc auroc bleu chrf correct dice em f iou map match mcc mrr ndcg pass pearson precision "
    "psnr recall reward right rouge score spearman ssim throughput",
    "lower": "bpb cer cost err error fid flops latency loss macs mae mape mse nll perplexity ppl rmse seconds ter "
    "wer wrong",
}
_BY_WORD = {word: direction for direction, words in _USUAL_NAMES.items() for word in words.split()}
_QUALIFIERS = {"at", "avg", "l", "mean", "median", "ms", "norm", "p", "rate", "test", "top", "train", "val"}
_NEGATIONS = {"false", "neg", "negative", "no", "non", "not", "per", "unsafe", "zero"}


def direction_of(metric: str, task: TaskSpec | None = None, stated: Mapping[str, Direction] = {}) -> Direction | None:
    """Return which values are better: as stated, else as the task's spec says, else as usual for such a name."""
    if metric in stated:
        return stated[metric]
    if task and metric in task.metrics:
        return task.metrics[metric].better
    own = metric.rpartition("/")[2].partition(",")[0]  # as in lm-eval's TASK/METRIC,FILTER
    own = own.lower().replace("bits_per_byte", "bpb")
    words = [word for word in re.findall("[a-z]+", own) if word not in _QUALIFIERS]
    words = [word for word in words if word != "score"] or words  # A score may be of anything, such as toxicity.
    is_clear = _NEGATIONS.isdisjoint(words) and len({_BY_WORD[word] for word in words if word in _BY_WORD}) == 1
    return _BY_WORD.get(words[-1]) if is_clear else None


def with_direction(metric: str) -> tuple[str, Direction | None]:
    """Split `NAME:lower` or `NAME:higher`. A bare name states no direction."""
    name, _, direction = metric.rpartition(":")
    return (name, direction) if name and direction in ("higher", "lower") else (metric, None)  # type: ignore[return-value]


def unknown_direction(metric: str) -> str:
    return (
        f"nothing says whether a higher or a lower {metric!r:.80} is better; write it with :higher or :lower after it"
    )


def main_metric(metrics: Iterable[str], task: TaskSpec | None, stated: Mapping[str, Direction] = {}) -> str | None:
    """Return the task's main metric, else the first that has a direction, else the first."""
    names = list(metrics)
    if task and task.main_metric in names:
        return task.main_metric
    return next((name for name in names if direction_of(name, task, stated)), next(iter(names), None))
