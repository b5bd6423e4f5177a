"""The paired difference of two evaluations: both are always judged on the same draw of samples."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from muster.wire.evaluate import Comparison, Difference, Flip
from muster_workers.data.parquet import from_parquet, schema_of
from muster_workers.failures import BadInput
from muster_workers.metrics.definitions import OWN_COLUMNS, Metric, Share, metrics_of, needed_columns
from muster_workers.metrics.intervals import RESAMPLES, estimate

_SHOWN = ("label_name", "prediction_name")


def compare(
    task: str,
    predictions: dict[str, bytes],
    a: str,
    b: str,
    most_flips: int,
    reported: Sequence[Mapping[str, float | None]] = (),
) -> Comparison:
    """`predictions` has the `predictions.parquet` of the jobs `a` and `b`, and `reported` their metrics."""
    whole = [_read(task, predictions[job]) for job in (a, b)]
    indices = [table["index"].to_numpy() for table in whole]
    _, *shared = np.intersect1d(indices[0], indices[1], assume_unique=True, return_indices=True)
    first, second = (table.take(rows) for table, rows in zip(whole, shared, strict=True))
    if not len(first):
        raise BadInput(f"The jobs {a} and {b} have no sample in common")
    if (place := pc.index(pc.equal(first["sample_hash"], second["sample_hash"]), False).as_py()) >= 0:
        raise BadInput(
            f"The jobs {a} and {b} scored different data: sample {first['index'][place]} "
            f"({first['sample'][place]} in {a}) differs in its input or its label"
        )
    warnings = []
    if len(first) < max(map(len, whole)):
        warnings.append(
            f"{a} scored {len(whole[0]):,} samples and {b} {len(whole[1]):,}; only those of both are compared"
        )
    if task == "language-modeling" and first["tokens"] != second["tokens"]:
        warnings.append("The models cut the text into different tokens, so their `token_perplexity` cannot be compared")
    ours, theirs = metrics_of(task, first), metrics_of(task, second)
    names = [name for name in ours if name in theirs]
    if task == "custom" and (
        own := sorted({name for pair in zip(whole, reported, strict=False) for name in _not_means(*pair)})
    ):
        names = [name for name in names if name not in own]
        warnings.append(f"Left out the metrics of `metrics_entrypoint`: {', '.join(own)}")
    verdict, right_in_a, right_in_b = "", np.zeros(0, bool), np.zeros(0, bool)
    for name in reversed(names):  # accuracy, or a custom task's first true-or-false value
        if isinstance(ours_share := ours[name], Share) and isinstance(their_share := theirs[name], Share):
            verdict, right_in_a, right_in_b = name, ours_share.holds, their_share.holds
    flipped = np.flatnonzero(right_in_a != right_in_b)[:most_flips]
    rows = zip(first.take(flipped).to_pylist(), second.take(flipped).to_pylist(), right_in_a[flipped], strict=True)
    answer = verdict if task == "custom" else "prediction"
    return Comparison(
        a=a,
        b=b,
        samples=len(first),
        metrics={name: _difference(ours[name], theirs[name], len(first)) for name in names},
        right_only_in_a=int((right_in_a & ~right_in_b).sum()),
        right_only_in_b=int((right_in_b & ~right_in_a).sum()),
        flipped=[
            Flip(
                index=in_a["index"],
                sample=in_a["sample"],
                right_in="a" if is_right else "b",
                label=None if task == "custom" else _named(in_a, "label"),
                a=_named(in_a, answer),
                b=_named(in_b, answer),
            )
            for in_a, in_b, is_right in rows
        ],
        warnings=warnings,
    )


def _read(task: str, data: bytes) -> pa.Table:
    schema = schema_of(data)
    wanted = [*OWN_COLUMNS, *needed_columns(task, schema), *(name for name in _SHOWN if name in schema.names)]
    return from_parquet(data, list(dict.fromkeys(wanted)))


def _not_means(table: pa.Table, reported: Mapping[str, float | None]) -> list[str]:
    """A user's function may give a metric the name of a per-sample value, as with a corpus's error rate."""
    means = {name: estimate(metric, len(table), 0, 0).value for name, metric in metrics_of("custom", table).items()}
    return [
        name for name, value in reported.items() if name not in means or not math.isclose(means[name] or 0, value or 0)
    ]


def _difference(a: Metric, b: Metric, samples: int) -> Difference:
    gap = estimate(lambda rows: b(rows) - a(rows), samples, 0, RESAMPLES)
    ends = (estimate(metric, samples, 0, 0).value for metric in (a, b))
    return Difference(a=next(ends), b=next(ends), difference=gap.value, interval=gap.interval)


def _named(row: dict[str, object], column: str) -> str:
    return str(row.get(f"{column}_name", row[column]))
