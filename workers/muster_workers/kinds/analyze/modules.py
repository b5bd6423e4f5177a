"""Parameter counts, and the table of a model's modules."""

from collections import Counter
from collections.abc import Iterable

import pyarrow as pa
from torch import Tensor, nn

from muster.wire.analyze import ParameterCounts
from muster_workers.kinds.analyze.counter import Count


def count_parameters(module: nn.Module) -> ParameterCounts:
    norms = (layer for layer in module.modules() if _is_normalization(layer))
    return ParameterCounts(
        total=_elements(module.parameters()),
        trainable=_elements(weight for weight in module.parameters() if weight.requires_grad),
        buffers=_elements(module.buffers()),
        normalization=_elements({weight for layer in norms for weight in layer.parameters(recurse=False)}),
    )


def module_table(module: nn.Module, count: Count) -> pa.Table:
    """A row for each module. `macs` and `parameters` include its children's, and the `own_` columns do not."""
    macs = Counter[str]()
    for name, own in count.own_macs.items():
        steps = name.split(".") if name else []
        for depth in range(len(steps) + 1):
            macs[".".join(steps[:depth])] += own
    return pa.Table.from_pylist(
        [
            {
                "name": name,
                "type": type(layer).__name__,
                "calls": count.calls[name],
                "macs": macs[name],
                "own_macs": count.own_macs[name],
                "parameters": _elements(layer.parameters()),
                "own_parameters": _elements(layer.parameters(recurse=False)),
            }
            for name, layer in module.named_modules()
        ]
    )


def _elements(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _is_normalization(layer: nn.Module) -> bool:
    # By name, since libraries write their own (LlamaRMSNorm, LayerNorm2d) without a common base.
    return any("Norm" in base.__name__ for base in type(layer).__mro__)
