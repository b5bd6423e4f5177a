"""Takes one unit's samples through a task: reads their files, then prepares, predicts and scores them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import pyarrow as pa
import torch

from muster.wire.redaction import redact_uri
from muster.wire.task_params import TaskParams
from muster_workers.base.failures import BadInput, JobFailure, UserCodeFailed, blame
from muster_workers.base.iterators import mapped
from muster_workers.base.meter import Meter
from muster_workers.data.cell_refs import Unreadable
from muster_workers.inference.reading import SampleReader, with_texts
from muster_workers.inference.stored_samples import all_cells, storable
from muster_workers.interfaces.labels import is_dropped
from muster_workers.interfaces.samples import Sample
from muster_workers.interfaces.task import Task, Unanswered
from muster_workers.models.capabilities import Part, Prepared

Skipped = tuple[int, str, str]
"""The index and name of a sample that was not scored, and the reason."""

DROPPED = "`label_map` drops its label"
REFUSED = "the model refused it: "

_BATCHES_READ_AHEAD = 3
_OTHER_TYPES = "The task gave one name values of different types"


class _Readable(NamedTuple):
    name: str
    hash: int
    label: Any


@dataclass
class _UnitLog:
    """What became of a unit's samples on their way to the model."""

    readable: dict[int, _Readable] = field(default_factory=dict)
    """By number, in the data's order."""
    skipped: list[Skipped] = field(default_factory=list)


class _Reading(NamedTuple):
    """A unit whose samples are being prepared."""

    prepared: Iterator[Prepared]
    log: _UnitLog


class UnitScorer:
    """Scores one rank's units. It fails the job as soon as this rank alone has skipped too many samples."""

    def __init__(self, params: TaskParams, reader: SampleReader, meter: Meter, failure: type[JobFailure]) -> None:
        """`failure` is what an error in the model's preprocessing counts as."""
        self._params = params
        self._reader = reader
        self._meter = meter
        self._failure = failure
        self._unreadable = 0
        self._threads = torch.get_num_threads()
        self._expected: tuple[Callable[[], list[Sample]], Part] | None = None
        self._read_ahead: Future[_Reading] | None = None
        self._ahead_thread = ThreadPoolExecutor(1)

    def close(self) -> None:
        self._ahead_thread.shutdown()

    def expect(self, samples: Callable[[], list[Sample]], part: Part) -> None:
        """Note the unit after the next. Its first batches are prepared while the model does the next one's last."""
        self._expected = samples, part

    def score(self, task: Task[Any], samples: list[Sample], part: Part) -> tuple[pa.Table | None, list[Skipped]]:
        """Return the unit's rows of the predictions, or None if no sample could be read; and the skipped samples."""
        meter, tables = self._meter, []
        done_before, scored = meter.done, 0
        begun, self._read_ahead = self._read_ahead, None
        own, log = begun.result() if begun else self._reading(task, samples, part)
        prepared = self._then_reading_ahead(task, own)
        for predicted in task.predict(prepared):
            if isinstance(predicted, Unanswered):
                del log.readable[predicted.sample.number]
                self._skip(log, predicted.sample.number, predicted.sample.name, f"{REFUSED}{predicted.reason}")
            elif numbers := [sample.number for sample in predicted.samples]:
                labels = [log.readable[number].label for number in numbers]
                columns = task.score(predicted, labels) if self._params.has_labels else task.outputs(predicted)
                tables.append(pa.table({"index": numbers, **columns}))
                scored += len(numbers)
                meter.advance(done_before + scored - meter.done)  # The model may have counted them already.
        meter.advance(done_before + len(samples) - meter.done)
        table = joined(tables) if tables else pa.table({"index": []})
        if table["index"].to_pylist() != list(log.readable) or next(prepared, None):
            raise RuntimeError(f"`predict` of {type(task).__name__} must yield each of its samples exactly once")
        if not tables:
            return None, log.skipped
        names, hashes, _ = zip(*log.readable.values(), strict=True)
        table = table.append_column("sample", pa.array(names))
        return table.append_column("sample_hash", pa.array(hashes)), log.skipped

    def _reading(self, task: Task[Any], samples: list[Sample], part: Part) -> _Reading:
        return _Reading(self._prepared(task, samples, part, log := _UnitLog()), log)

    def _then_reading_ahead(self, task: Task[Any], prepared: Iterator[Prepared]) -> Iterator[Prepared]:
        """Yield the samples, and then start on the expected unit's. So the reader serves one unit at a time."""

        def begin(samples: Callable[[], list[Sample]], part: Part) -> _Reading:
            rest, log = self._reading(task, samples(), part)
            first = list(islice(rest, _BATCHES_READ_AHEAD * self._params.batch_size))
            return _Reading(chain(iter(first), rest), log)

        yield from prepared
        if self._expected:
            self._read_ahead, self._expected = self._ahead_thread.submit(begin, *self._expected), None

    def _prepared(self, task: Task[Any], samples: list[Sample], part: Part, log: _UnitLog) -> Iterator[Prepared]:
        """Yield the readable samples in order, and note every sample in `log`."""
        params, names, wanted = self._params, task.context.contents.data_classes, []
        for sample in samples:
            if params.label_map and isinstance(sample.label, str) and is_dropped(sample.label, params.label_map, names):
                log.skipped.append((sample.number, sample.name, DROPPED))
            else:
                wanted.append(sample._replace(part=part))
        filled, prepare = self._reader.filled(wanted), partial(self._prepare, task)
        # A user's own `preprocess` may not be safe on several threads.
        threads = self._threads if task.prepares_slowly and not params.backend_spec.runs_user_code else 1
        for sample, outcome, value in mapped(prepare, filled, threads) if threads > 1 else map(prepare, filled):
            self._meter.beat()
            if isinstance(outcome, _Readable):
                log.readable[sample.number] = outcome
                yield Prepared(sample.number, sample.name, value)
            elif part.number == 0:  # A long document counts once.
                self._skip(log, sample.number, sample.name, str(outcome))

    def _skip(self, log: _UnitLog, number: int, name: str, reason: str) -> None:
        log.skipped.append((number, name, storable(reason)))
        self._unreadable += 1
        check_skipped(self._params, self._unreadable, log.skipped[-1])

    def _prepare(self, task: Task[Any], sample: Sample) -> tuple[Sample, _Readable | Unreadable, Any]:
        with blame(self._failure, f"Preprocessing the sample {sample.name} raised"):
            try:
                for cell in all_cells(sample).values():
                    if isinstance(cell, Unreadable):
                        raise cell
                decoded = decoded_for_task(sample, self._params)
                label = task.read_label(decoded) if self._params.has_labels else None
                readable = _Readable(sample.name, task.sample_hash(sample), label)
                return sample, readable, task.prepare(decoded._replace(label=""))
            except Unreadable as reason:
                return sample, reason, None


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    """Join the tables in the order of `index`. A task may give whole numbers in one batch and fractions in the next."""
    with blame(UserCodeFailed, _OTHER_TYPES):
        return pa.concat_tables(tables, promote_options="permissive").sort_by("index")


def unified(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Return the schema that `joined` would give tables of these."""
    with blame(UserCodeFailed, _OTHER_TYPES):
        return pa.unify_schemas(list(dict.fromkeys(schemas)), promote_options="permissive")


def decoded_for_task(sample: Sample, params: TaskParams) -> Sample:
    """Return the sample with its files as texts for a task on texts. Other tasks get their bytes."""
    return with_texts(sample, params.encoding) if params.task_spec.input_holds == "text" else sample


def check_skipped(params: TaskParams, count: int, latest: Skipped) -> None:
    if count > params.max_skipped:
        _, name, reason = latest
        verb, data = "score" if params.has_labels else "predict", redact_uri(params.data or params.task)
        raise BadInput(
            f"Cannot {verb} the sample {name} of {data}: {reason}. To leave out "
            f"unreadable samples, raise `max_skipped` (now {params.max_skipped})"
        )
