"""Gives a custom task every column of its data."""

import inspect
from collections.abc import Iterator
from itertools import chain, islice

from muster.wire.base import Document
from muster.wire.kinds.evaluate import EvaluateParams
from muster_workers.base.failures import BadInput
from muster_workers.data import whole_rows
from muster_workers.data.records import Source
from muster_workers.interfaces.listing import SampleLister
from muster_workers.interfaces.samples import Sample
from muster_workers.models.user_code import UserCode


class RowLister(SampleLister):
    @property
    def document(self) -> Document:
        return "line"

    def check_params(self, code: UserCode) -> None:
        """Refuse a function that is missing, or that does not take `task_args`."""
        params = self.params
        if isinstance(params, EvaluateParams) and params.metrics_entrypoint:
            code.function(params.metrics_entrypoint)
        function = code.function(params.entrypoint or "")
        try:
            inspect.signature(function).bind("model", "batch", **params.task_args)
        except TypeError as error:
            raise BadInput(f"Cannot call {params.entrypoint} with a model, a batch and `task_args`: {error}") from None

    def find_columns(self, source: Source) -> dict[str, int]:
        return whole_rows.columns_of(source)

    def samples(self, source: Source, first: int, prefix: str) -> Iterator[Sample]:
        samples = super().samples(source, first, prefix)
        inspected = list(islice(samples, whole_rows.ROWS_INSPECTED))
        of_files = whole_rows.file_columns((each.cells for each in inspected), source, self.inputs)
        for sample in chain(inspected, samples):
            yield sample._replace(cells=whole_rows.with_file_refs(sample.cells, of_files, source.uri))
