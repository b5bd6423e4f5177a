"""The user's code turns each batch into per-sample values."""

import hashlib
import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from PIL import Image

from muster.wire.kinds.evaluate import EvaluateParams
from muster_workers.base.failures import UserCodeFailed, blame, on_out_of_memory
from muster_workers.base.iterators import batched, prefetched
from muster_workers.data import whole_rows
from muster_workers.data.parquet import FORMAT
from muster_workers.interfaces.samples import Sample
from muster_workers.interfaces.task import Predicted, Scores, Summary, Task, TaskContext
from muster_workers.interfaces.task_metrics import OWN_COLUMNS
from muster_workers.metrics.bounds import Array
from muster_workers.metrics.intervals import Estimate, estimate
from muster_workers.models.capabilities import Prepared, TorchModule
from muster_workers.models.user_code import seed_for
from muster_workers.tasks.custom.listing import RowLister

_RESAMPLES = 200  # the user's function may be slow
_NAME = re.compile(r"\w[\w .@%+=/()-]{0,99}")
_TENSORS, _IMAGES = "tensors/", "images/"


class Custom(Task[TorchModule]):
    lister = RowLister
    prepares_slowly = True

    def __init__(self, model: TorchModule, context: TaskContext) -> None:
        super().__init__(model, context)
        # It is imported now, so that whatever it sets in torch on import is undone before the first batch.
        self._function = context.code.function(self.params.entrypoint or "")

    def prepare(self, sample: Sample) -> dict[str, Any]:
        return whole_rows.decoded(sample.cells)

    def predict(self, samples: Iterable[Prepared]) -> Iterator[Predicted]:
        tensors: dict[str, torch.Tensor] = {}
        file = ""
        for batch in prefetched(batched(samples, self.params.batch_size), 1):
            file = file or f"{_TENSORS}{batch[0].number:09d}.safetensors"
            columns = {}
            for name, values in self._call(batch).items():
                with blame(UserCodeFailed, f"Cannot store the values of {name!r} that {self.params.entrypoint} gave"):
                    pairs = zip(batch, values, strict=True)
                    columns[name] = pa.array(
                        [self._stored(name, each.number, value, file, tensors) for each, value in pairs]
                    )
            yield Predicted(batch, columns)
        if tensors:
            self.context.rank.save_artifact(file, safetensors.torch.save(tensors, FORMAT))

    def hashed(self, table: pa.Table) -> Iterator[bytes]:
        yield from super().hashed(table)
        saved = self.context.rank.artifacts
        yield from (saved[name].sha256.encode() for name in sorted(saved) if name.startswith((_TENSORS, _IMAGES)))

    def summarize(self, scores: Scores) -> Summary:
        assert isinstance(self.params, EvaluateParams)
        if not (name := self.params.metrics_entrypoint):
            return Summary()
        function, values = self.context.code.function(name), self._all_values(scores.table)

        def call(rows: Iterable[int]) -> dict[str, float]:
            self.context.rank.meter.beat()
            seed_for(self.params.seed, 0)
            found = function({column: [cells[row] for row in rows] for column, cells in values.items()})
            if not isinstance(found, Mapping):
                raise TypeError(f"it must return a dict of numbers, not {type(found).__name__}")
            return {str(metric): math.nan if value is None else float(value) for metric, value in found.items()}

        samples, resamples = len(scores.table), self.params.resamples
        with blame(UserCodeFailed, f"{name} raised"):
            known = {_digest(np.arange(samples)): call(range(samples))}

        def metrics_on(rows: Array) -> dict[str, float]:
            """Return the metrics on a draw. All metrics see the same draws, so each draw costs one call."""
            if (digest := _digest(rows)) not in known:
                known[digest] = {}
                with suppress(Exception):  # as a draw with a single class may make it
                    known[digest] = call(rows.tolist())
            return known[digest]

        def metric(key: str, rows: Array, draws: Array) -> Array:
            return np.array([metrics_on(rows[draw]).get(key, math.nan) for draw in draws])

        def estimates_on(rows: Array) -> dict[str, Estimate]:
            count, keys = _RESAMPLES if resamples is None else resamples, next(iter(known.values()))
            return {key: estimate(partial(metric, key, rows), len(rows), self.params.seed, count) for key in keys}

        return Summary(estimates=estimates_on(np.arange(samples)), estimates_on=estimates_on)

    def _call(self, batch: list[Prepared]) -> dict[str, Any]:
        name, module = self.params.entrypoint or "", self.model.module
        columns = {column: None for each in batch for column in each.value}
        seed_for(self.params.seed, batch[0].number)
        with (
            on_out_of_memory(f"Out of memory in {name}; {self.params.advice_on_memory()}"),
            blame(UserCodeFailed, f"{name} raised on the batch with {batch[0].name}"),
            torch.no_grad(),
        ):
            cells = {column: [each.value.get(column) for each in batch] for column in columns}
            arguments = deepcopy(self.params.task_args)  # so that no call changes the next
            found = self._function(module, cells, **arguments)
        if not isinstance(found, Mapping):
            raise UserCodeFailed(f"{name} must return a dict of per-sample values, not {type(found).__name__}")
        for key, values in found.items():
            if key in OWN_COLUMNS or not (isinstance(key, str) and _NAME.fullmatch(key)):
                raise UserCodeFailed(f"{name} gave values under {key!r:.80}; use a short name other than {OWN_COLUMNS}")
            is_list = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
            if not is_list or len(values) != len(batch):
                gave = f"{len(values)} values" if is_list else f"a single {type(values).__name__}"
                raise UserCodeFailed(f"{name} must give {key!r} a value for each of {len(batch)} samples, not {gave}")
        return {
            key: values.detach().cpu() if isinstance(values, torch.Tensor) else values for key, values in found.items()
        }

    def _stored(self, name: str, number: int, value: Any, file: str, tensors: dict[str, torch.Tensor]) -> Any:
        """Return the value for its column. A tensor or an image is saved as an artifact, and its name is returned."""
        if isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.ndim == 0:
            return value.item()
        if isinstance(value, torch.Tensor | np.ndarray):
            tensors[f"{name}/{number}"] = (
                torch.as_tensor(value).detach().cpu().clone(memory_format=torch.contiguous_format)
            )
            return file
        if isinstance(value, Image.Image):
            value.save(png := io.BytesIO(), "PNG")
            self.context.rank.save_artifact(artifact := f"{_IMAGES}{name}/{number}.png", png.getvalue())
            return artifact
        return value

    def _all_values(self, table: pa.Table) -> dict[str, list[Any]]:
        """Return each name's values for all samples, with the tensors back in their places."""
        saved = {name: stored for name, stored in self.context.rank.artifacts.items() if name.startswith(_TENSORS)}
        tensors = {
            key: tensor
            for stored in saved.values()
            for key, tensor in safetensors.torch.load(self.context.rank.storage.get(stored.key)).items()
        }
        numbers = table["index"].to_pylist()
        return {
            name: [
                tensors.get(f"{name}/{number}", cell)
                for number, cell in zip(numbers, table[name].to_pylist(), strict=True)
            ]
            for name in self.summary_columns(table.schema)
        }


def _digest(rows: Array) -> bytes:
    return hashlib.sha256(rows.tobytes()).digest()
