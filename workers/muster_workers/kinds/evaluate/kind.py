import json
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import torch

from muster.wire.evaluate import EvaluateParams, EvaluateResult
from muster.wire.redaction import redact_uri
from muster_workers.context import RankContext
from muster_workers.data.parquet import from_parquet, to_parquet
from muster_workers.failures import BadInput, blame
from muster_workers.kinds.base import Findings
from muster_workers.kinds.evaluate import samples, scores
from muster_workers.kinds.evaluate.decoding import Unreadable, decode_all
from muster_workers.kinds.evaluate.labels import class_indices, could_be_indices
from muster_workers.kinds.evaluate.samples import Dataset, Sample
from muster_workers.kinds.units import Partial, Plan, Unit, UnitKind, batched
from muster_workers.models.classifier import Classifier, Prepared
from muster_workers.models.sources import model_source
from muster_workers.models.weights import Checkpoint

_BATCHES_IN_A_UNIT = 8
_MOST_LABELS = 100_000


class EvaluatePlan(Plan):
    revision: str | None
    weights_sha256: str | None
    labels: list[str]
    """Each distinct one."""
    missing_from_source: int


class UnitScores(Partial):
    scores: bytes
    """Parquet, in `scores.SCHEMA`."""
    class_count: int
    skipped: list[tuple[int, str, str]]
    """The index, name and reason of each unreadable sample."""
    truncated: int
    like_probabilities: bool
    """Whether all its logits look as if softmax had been applied already."""
    seconds: float


class _Ready(NamedTuple):
    number: int
    sample: Sample
    prepared: Prepared


class Evaluate(UnitKind[EvaluateParams, EvaluatePlan, UnitScores]):
    """Logits move with the make-up of their batch, so batches are formed within units, from the data alone."""

    plan_type = EvaluatePlan
    partial_type = UnitScores
    counts = "samples"

    def __init__(self, params: EvaluateParams, context: RankContext) -> None:
        super().__init__(params, context)
        self._source = model_source(params, context.inputs)
        self._model: Classifier | None = None
        self._class_of: dict[str, int] | None = None
        self._skipped_here = 0

    def plan(self) -> EvaluatePlan:
        dataset, labels = Dataset(self.params, self.context.inputs), dict[str, None]()

        def noting_labels(found: Iterable[Sample]) -> Iterator[Sample]:
            for sample in found:
                labels[sample.label] = None
                if len(labels) > _MOST_LABELS:
                    raise BadInput(f"The data has over {_MOST_LABELS:,} distinct labels; check `columns.label`")
                yield sample

        rows = noting_labels(islice(dataset.samples(), self.params.limit))
        units = self.cut(rows, samples.SCHEMA, self.params.batch_size * _BATCHES_IN_A_UNIT)
        if not units:
            raise BadInput(f"{redact_uri(self.params.data)} has no samples")
        return EvaluatePlan(
            units=units,
            revision=self._source.pin(with_weights=self._checkpoint is None),
            weights_sha256=self._weights_sha256,
            labels=[label for label in labels if label],
            missing_from_source=dataset.missing_from_source,
        )

    def run_unit(self, plan: EvaluatePlan, unit: Unit, rows: pa.Table) -> UnitScores:
        model, started = self._classifier(plan), time.perf_counter()
        skipped: list[tuple[int, str, str]] = []
        ready: Iterable[_Ready] = self._prepare(model, unit, [Sample(**row) for row in rows.to_pylist()], skipped)
        if self.params.task == "text-classification":  # texts of like length need little padding
            ready = sorted(ready, key=lambda each: each.prepared.length)
        tables, class_count, truncated, like_probabilities = [scores.SCHEMA.empty_table()], 0, 0, True
        for batch in batched(ready, self.params.batch_size):
            logits = self._logits(model, batch)
            class_count = logits.size(1)
            self._class_of = self._class_of or class_indices(plan.labels, model.classes, class_count)
            labels = [self._class_of[each.sample.label] for each in batch]
            numbers, names = [each.number for each in batch], [each.sample.name for each in batch]
            tables.append(scores.score_batch(numbers, names, labels, logits))
            like_probabilities &= scores.are_probabilities(logits)
            truncated += sum(each.prepared.truncated for each in batch)
            self.context.meter.advance(len(batch))
        return UnitScores(
            scores=to_parquet(pa.concat_tables(tables).sort_by("index")),
            class_count=class_count,
            skipped=skipped,
            truncated=truncated,
            like_probabilities=like_probabilities,
            seconds=time.perf_counter() - started,
        )

    def worth_redoing(self, partial: UnitScores) -> bool:
        return bool(partial.skipped)

    def merge(self, plan: EvaluatePlan, partials: Sequence[UnitScores]) -> Findings:
        skipped = [each for partial in partials for each in partial.skipped]
        self._check_skipped(len(skipped), skipped)
        table = pa.concat_tables(from_parquet(partial.scores) for partial in partials)
        if not len(table):
            raise BadInput(f"No sample could be read. The first, {skipped[0][1]}: {skipped[0][2]}")
        model = self._classifier(plan)
        self.context.save_artifact("predictions.parquet", to_parquet(scores.predictions(table, model.classes)))
        if skipped:
            listed = pa.table(list(map(list, zip(*skipped, strict=True))), ["index", "sample", "reason"])
            self.context.save_artifact("skipped.parquet", to_parquet(listed))
        class_count = max(partial.class_count for partial in partials)
        busy_ranks = min(self.context.group.size, len(partials))
        result = EvaluateResult(
            samples=len(table),
            skipped=len(skipped),
            truncated=sum(partial.truncated for partial in partials),
            missing_from_source=plan.missing_from_source,
            metrics=scores.metrics(table, class_count),
            predictions_sha256=scores.predictions_sha256(table),
            samples_per_s=len(table) * busy_ranks / sum(partial.seconds for partial in partials),
            revision=plan.revision,
            warnings=[*model.warnings, *_doubts(plan, partials, model, class_count)],
        )
        return Findings(result)

    def _prepare(
        self, model: Classifier, unit: Unit, found: list[Sample], skipped: list[tuple[int, str, str]]
    ) -> Iterator[_Ready]:
        contents = decode_all(found, self.params.task, self.context.inputs)
        for number, (sample, content) in enumerate(zip(found, contents, strict=True), unit.start):
            if isinstance(content, Unreadable):
                skipped.append((number, sample.name, str(content)))
                self._skipped_here += 1
                self._check_skipped(self._skipped_here, skipped)
                self.context.meter.advance(1)
                continue
            with blame(self._source.failure, f"Preprocessing the sample {sample.name} raised"):
                prepared = model.prepare(content)
            self.context.meter.beat()
            yield _Ready(number, sample, prepared)

    def _check_skipped(self, count: int, skipped: list[tuple[int, str, str]]) -> None:
        if count > self.params.max_skipped:
            _, name, reason = skipped[-1]
            raise BadInput(
                f"Cannot score the sample {name} of {redact_uri(self.params.data)}: {reason}. To leave out "
                f"unreadable samples, raise `max_skipped` (now {self.params.max_skipped})"
            )

    def _logits(self, model: Classifier, batch: list[_Ready]) -> torch.Tensor:
        with blame(self._source.failure, f"The model raised on the batch with {batch[0].sample.name}"):
            with torch.inference_mode():
                logits = model.logits([each.prepared for each in batch])
            logits = logits.to("cpu", torch.float64)
        for each, finite in zip(batch, logits.isfinite().all(dim=1).tolist(), strict=True):
            if not finite:
                raise self._source.failure(
                    f"The model gives NaN or infinite logits for the sample {each.sample.name} "
                    f"in {self.params.dtype}; check its weights and `dtype`"
                )
        return logits

    @cached_property
    def _checkpoint(self) -> Checkpoint | None:
        uri = self.params.weights
        return Checkpoint(self.context.inputs.file(uri), redact_uri(uri)) if uri else None

    @cached_property
    def _weights_sha256(self) -> str | None:
        return self._checkpoint.sha256() if self._checkpoint else None

    def _classifier(self, plan: EvaluatePlan) -> Classifier:
        if self._model is None:
            params, started = self.params, time.perf_counter()
            identity = [
                params.model,
                params.model_args,
                params.task,
                params.dtype,
                plan.revision,
                plan.weights_sha256,
                params.model_folder and self.context.assignment.owner,  # a hash alone must not reach another's upload
            ]
            self._model, cached = self.context.models.get(json.dumps(identity), lambda: self._load(plan))
            took = "was already loaded" if cached else f"loaded in {time.perf_counter() - started:.1f} s"
            print(f"{params.model} {took} on {self._model.device}")
            for warning in self._model.warnings:
                print(f"Warning: {warning}")
        return self._model

    def _load(self, plan: EvaluatePlan) -> Classifier:
        if self._weights_sha256 != plan.weights_sha256:
            raise BadInput(f"{redact_uri(self.params.weights or '')} changed while the job ran; retry it")
        with blame(self._source.failure, f"Cannot load {self.params.model}"):
            model = self._source.classifier(self.params.task, plan.revision, self._checkpoint)
            model.move(self.context.group.device, getattr(torch, self.params.dtype))
        return model


def _doubts(plan: EvaluatePlan, partials: Sequence[UnitScores], model: Classifier, class_count: int) -> Iterator[str]:
    if could_be_indices(class_indices(plan.labels, model.classes, class_count), class_count):
        yield "The labels were read as the model's class names, but would do as indices too; check `label_name`"
    if all(partial.like_probabilities for partial in partials):
        yield "The model seems to give probabilities, not logits, so `log_loss` and `score` are off; drop its softmax"
