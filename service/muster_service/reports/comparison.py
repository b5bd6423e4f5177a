"""The paired difference of two evaluations, on the samples that both scored."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from muster.wire.comparisons import Comparison, Difference, Flip, SliceComparison
from muster.wire.kinds.evaluate import SMALL_SLICE, EvaluateResult
from muster.wire.metrics import direction_of, main_metric
from muster.wire.specs import TaskSpec
from muster_workers.base.failures import BadInput
from muster_workers.data.parquet import from_parquet, schema_of
from muster_workers.interfaces.scored_samples import cut_text, is_shown
from muster_workers.interfaces.slices import kept_in, of_the_task, rows_by_value
from muster_workers.interfaces.task_metrics import OWN_COLUMNS, Evaluation, Paired, TaskMetrics, metrics_for
from muster_workers.metrics.base import Metric
from muster_workers.metrics.bounds import Array
from muster_workers.metrics.intervals import difference

_CONTEXT_COLUMNS = 4
_CONTEXT_CHARACTERS = 600


class Job(NamedTuple):
    id: str
    result: EvaluateResult
    predictions: bytes
    """The contents of the job's `predictions.parquet`."""
    task_args: Mapping[str, object] = {}


def compare(task: TaskSpec, job_a: Job, job_b: Job, most_flips: int) -> Comparison:
    """Compare two evaluations. Raise `BadInput` if they share no sample, or if a shared sample's data differs."""
    metrics = metrics_for(task)
    a, b, rows = _aligned(metrics, job_a, job_b)
    warnings = []
    if len(a.shared) < max(len(a.whole), len(b.whole)):
        warnings.append(
            f"{job_a.id} scored {len(a.whole):,} samples and {job_b.id} {len(b.whole):,}; "
            "only those of both are compared"
        )
    paired = metrics.paired(a, b)
    verdict, only_in_a, only_in_b = _right_in_only_one(metrics, a.shared, b.shared)
    flipped = np.flatnonzero(only_in_a | only_in_b)[:most_flips]
    contexts = [_contexts(job, own[flipped]) for job, own in zip((job_a, job_b), rows, strict=True)]
    in_both = zip(
        *(each.shared.take(flipped).to_pylist() for each in (a, b)), only_in_a[flipped], *contexts, strict=True
    )
    differences = _differences(task, paired, a, b)
    columns = _slice_columns(job_b, rows[1]) | _slice_columns(job_a, rows[0])
    return Comparison(
        a=job_a.id,
        b=job_b.id,
        samples=len(a.shared),
        metrics=differences,
        main_metric=main_metric(differences, task, job_b.result.directions | job_a.result.directions),
        slices={name: dict(_slices(metrics, a, b, columns[name])) for name in sorted(columns)},
        right_only_in_a=int(only_in_a.sum()),
        right_only_in_b=int(only_in_b.sum()),
        flipped=[
            Flip(
                index=in_a["index"],
                sample=in_a["sample"],
                right_in="a" if is_right else "b",
                label=metrics.answer(in_a, verdict).label,
                a=metrics.answer(in_a, verdict).answer,
                b=metrics.answer(in_b, verdict).answer,
                context=context_a | context_b,
            )
            for in_a, in_b, is_right, context_a, context_b in in_both
        ],
        warnings=[*warnings, *paired.warnings, *_differences_of_method(metrics, job_a, job_b)],
    )


def p_value(task: TaskSpec, job_a: Job, job_b: Job, metric: str) -> float | None:
    """Return that of one metric's difference, if it has one. Raise `BadInput` as `compare` does."""
    metrics = metrics_for(task)
    ours, theirs, _ = metrics.paired(*_aligned(metrics, job_a, job_b)[:2])
    return difference(ours[metric], theirs[metric]).p_value if metric in ours and metric in theirs else None


def _aligned(metrics: TaskMetrics, a: Job, b: Job) -> tuple[Evaluation, Evaluation, list[Array]]:
    """Return both jobs on the samples that they share, and the positions of those in each job's predictions."""
    whole = [_read(metrics, job.predictions) for job in (a, b)]
    indices = [table["index"].to_numpy() for table in whole]
    _, *shared = np.intersect1d(indices[0], indices[1], assume_unique=True, return_indices=True)
    first, second = (table.take(rows) for table, rows in zip(whole, shared, strict=True))
    if not len(first):
        raise BadInput(f"The jobs {a.id} and {b.id} have no sample in common")
    if (row := pc.index(pc.equal(first["sample_hash"], second["sample_hash"]), False).as_py()) >= 0:
        cause = (
            f"The jobs {a.id} and {b.id} scored different data: sample {first['index'][row]} "
            f"({first['sample'][row]} in {a.id}) differs in its input or its label"
        )
        raise BadInput(". ".join(filter(None, [cause, metrics.advice_on_different_data])))
    return Evaluation(a.result, whole[0], first), Evaluation(b.result, whole[1], second), shared


def _differences(task: TaskSpec, paired: Paired, a: Evaluation, b: Evaluation) -> dict[str, Difference]:
    def of(name: str) -> Difference:
        ours, theirs = paired.a[name], paired.b[name]
        gap, stated = difference(ours, theirs), [each.result.directions for each in (a, b)]
        ways = {direction_of(name, task, stated[0] | stated[1]), direction_of(name, task, stated[1] | stated[0])}
        return Difference(
            a=_value(ours),
            b=_value(theirs),
            difference=gap.value,
            interval=gap.interval,
            interval_method=gap.method,
            p_value=gap.p_value,
            better=ways.pop() if len(ways) == 1 else None,
        )

    return {name: of(name) for name in paired.a if name in paired.b}


def _slice_columns(job: Job, rows: Array) -> dict[str, pa.ChunkedArray]:
    stored = kept_in(schema_of(job.predictions))
    return {name: from_parquet(job.predictions, [stored[name]])[0].take(rows) for name in job.result.slices}


def _slices(
    metrics: TaskMetrics, a: Evaluation, b: Evaluation, column: pa.ChunkedArray
) -> Iterator[tuple[str, SliceComparison]]:
    for value, rows in rows_by_value(column).items():
        paired = metrics.paired(*(each._replace(shared=each.shared.take(rows)) for each in (a, b)))
        differences = _differences(metrics.spec, paired, a, b)
        yield value, SliceComparison(samples=len(rows), small=len(rows) < SMALL_SLICE, metrics=differences)


def _contexts(job: Job, rows: Array) -> list[dict[str, str]]:
    """Return the prompt and the first kept columns at these ascending rows. Few are read at once."""
    schema, found, start = schema_of(job.predictions), list[dict[str, Any]](), 0
    names = {"prompt": "prompt"} if "prompt" in of_the_task(schema).names else {}
    names |= {stored: name for name, stored in kept_in(schema).items() if is_shown(schema.field(stored))}
    if not (columns := list(names)[:_CONTEXT_COLUMNS]) or not len(rows):
        return [{}] * len(rows)
    for batch in pq.ParquetFile(pa.BufferReader(job.predictions)).iter_batches(512, columns=columns, use_threads=False):
        found += batch.take(rows[(start <= rows) & (rows < start + len(batch))] - start).to_pylist()
        if (start := start + len(batch)) > rows[-1]:
            break
    return [
        {names[name]: cut_text(str(cell), _CONTEXT_CHARACTERS) for name, cell in row.items() if cell is not None}
        for row in found
    ]


def _right_in_only_one(metrics: TaskMetrics, a: pa.Table, b: pa.Table) -> tuple[str, Array, Array]:
    """Return the column that says which samples are right, and masks of those that only A or only B gets right.

    Both jobs are judged by the same columns, and a sample that either leaves unjudged is in neither mask.
    """
    columns = metrics.correct_columns(pa.schema(each for each in a.schema if each in b.schema))
    in_a, in_b = (metrics.correct(table.select(["index", *columns])) for table in (a, b))
    only_in_a, only_in_b = (pc.and_not(*pair).fill_null(False).to_numpy() for pair in ((in_a, in_b), (in_b, in_a)))
    return next(iter(columns), ""), only_in_a, only_in_b


def _differences_of_method(metrics: TaskMetrics, a: Job, b: Job) -> list[str]:
    """Return a warning that names each way in which the two jobs were scored differently, if there is any."""
    # A result from the first release does not state its preprocessing, which does not mean that it differed.
    both_state = all(each.result.provenance.preprocessing for each in (a, b))

    def method(job: Job) -> dict[str, object]:
        result, own = job.result, metrics.method(job.result, job.task_args)
        steps = (result.provenance.preprocessing or {}) if both_state else {}
        preprocessing = {f"preprocessing.{name}": value for name, value in steps.items()}
        prompting = result.provenance.prompting or {}
        return {"scoring_version": result.provenance.scoring_version, **preprocessing, **prompting, **own}

    ours, theirs = method(a), method(b)
    named = [
        f"`{name}` is {_as_text(ours.get(name))} in A and {_as_text(theirs.get(name))} in B"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
    if not named:
        return []
    return [f"The jobs were scored by different methods, which may explain a difference: {'; '.join(named)}"]


def _as_text(setting: object) -> str:
    return "not stated" if setting is None else json.dumps(setting, ensure_ascii=False)


def _read(metrics: TaskMetrics, data: bytes) -> pa.Table:
    schema = of_the_task(schema_of(data))
    wanted = [*OWN_COLUMNS, *metrics.columns(schema), *metrics.correct_columns(schema), *metrics.answer_columns(schema)]
    return from_parquet(data, list(dict.fromkeys(wanted)))


def _value(metric: Metric) -> float | None:
    return metric.value if math.isfinite(metric.value) else None
