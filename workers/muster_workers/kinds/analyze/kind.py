import math
from contextlib import nullcontext

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from muster.wire.analyze import AnalyzedInput, AnalyzeParams, AnalyzeResult, InputSpec
from muster_workers.data.parquet import to_parquet
from muster_workers.failures import BadInput, JobFailure, blame, summary
from muster_workers.kinds.analyze.counter import Count, count_macs
from muster_workers.kinds.analyze.fvcore_count import FvcoreReport, run_fvcore
from muster_workers.kinds.analyze.inputs import as_arguments, described, make_tensors
from muster_workers.kinds.analyze.modules import count_parameters, module_table
from muster_workers.kinds.base import Findings, Kind
from muster_workers.models.base import ModelSource
from muster_workers.models.sources import model_source

# Past this, a model is never built in real memory.
_MOST_REAL_ELEMENTS = 1_500_000_000


class Analyze(Kind[AnalyzeParams]):
    """One forward pass, on rank 0. It runs on shapes alone where it can, so no weights or memory are needed."""

    _source: ModelSource
    _revision: str | None
    _real_elements = 0
    """What a pass on real tensors would hold."""

    def run(self) -> Findings | None:
        if self.context.group.rank != 0:
            return None
        self.context.meter.expect(1, "models")
        self._source = model_source(self.params, self.context.inputs)
        self._revision = self._source.pin(with_weights=False)
        warnings = []
        try:
            module, specs, count = self._count("meta")
        except JobFailure as failure:
            # Without a cause it is our own refusal, which real tensors would not change.
            if failure.__cause__ is None or self._real_elements > _MOST_REAL_ELEMENTS:
                raise
            module, specs, count = self._count("cpu")
            warnings.append(f"Counted on real tensors, since shapes alone failed: {_first_line(failure.__cause__)}")
        if self.params.inputs is None and self.params.source == "python":
            warnings.append(f"Guessed {described(specs)} from the first layer; give `inputs` to be sure")
        macs, parameters = count.own_macs.total(), count_parameters(module)
        print(f"{self.params.model} on {described(specs)}: {macs:,} MACs, {parameters.total:,} parameters")
        self.context.save_artifact("modules.parquet", to_parquet(module_table(module, count)))
        fvcore, fvcore_skipped = self._fvcore(module, specs)
        for name, text in (
            ("flop_table.txt", fvcore and fvcore.table),
            ("flop_tree.txt", fvcore and fvcore.tree),
        ):
            self.context.save_artifact(name, f"{text or fvcore_skipped}\n".encode())
        self.context.meter.advance(1)
        result = AnalyzeResult(
            macs=macs,
            flops=2 * macs,
            parameters=parameters,
            inputs=[AnalyzedInput(**spec.model_dump()) for spec in specs],
            uncounted_ops=count.uncounted_ops,
            complete=not count.uncounted_ops,
            fvcore=fvcore.count if fvcore else None,
            fvcore_skipped=fvcore_skipped,
            revision=self._revision,
            warnings=warnings,
        )
        return Findings(result)

    def _build(self, device: str) -> nn.Module:
        with blame(self._source.failure, f"Cannot build {self.params.model}"), torch.device(device):
            return self._source.build(self._revision).eval()

    def _count(self, device: str) -> tuple[nn.Module, list[InputSpec], Count]:
        params, module = self.params, self._build(device)
        specs = params.inputs or self._source.example_inputs(module, params.batch_size, params.sequence_length)
        weights = sum(each.numel() for each in module.parameters() if not nn.parameter.is_lazy(each))
        # A guess at the activations, until a pass has counted them.
        self._real_elements = weights + 200 * sum(math.prod(spec.shape) for spec in specs)
        hint = "" if params.inputs else " (inferred; give `inputs` if that is wrong)"
        with (
            blame(
                self._source.failure if params.inputs else BadInput,
                f"{params.model} fails on {described(specs)}{hint}",
            ),
            # Libraries skip their checks of a mask's values when they see fake tensors.
            FakeTensorMode(allow_non_fake_inputs=True) if device == "meta" else nullcontext(),
        ):
            args, kwargs = as_arguments(specs, make_tensors(specs, device))
            count = count_macs(module, lambda: module(*args, **kwargs), self.context.meter.beat)
        self._real_elements = weights + count.activations
        return module, specs, count

    def _fvcore(self, module: nn.Module, specs: list[InputSpec]) -> tuple[FvcoreReport | None, str | None]:
        """fvcore's report, or why there is none. Its failure never fails the job."""
        if self._real_elements > _MOST_REAL_ELEMENTS:
            return None, "fvcore needs real tensors, and this model or its inputs are too large for that"
        try:
            if any(weight.is_meta for weight in module.parameters()):
                module = self._build("cpu")
            return run_fvcore(module, specs, make_tensors(specs, "cpu")), None
        except Exception as error:
            return None, f"fvcore failed: {_first_line(error)}"


def _first_line(error: BaseException) -> str:
    return summary(error).splitlines()[0][:300]
