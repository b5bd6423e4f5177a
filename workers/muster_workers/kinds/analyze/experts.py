"""The share of a mixture of experts that one token leaves unused."""

import re

from torch import nn

from muster_workers.kinds.analyze.modules import elements, lineage
from muster_workers.tracing.trace import Trace

_EXPERTS = re.compile(r"(?i)(?<!shared_)(?<!shared)experts$")


def idle_parameters(module: nn.Module, trace: Trace) -> int | None:
    """Goes by what the router did: it picked the best few out of as many as there are experts. None if it did not."""
    idle, holders = 0, set[str]()
    for name, layer in module.named_modules():
        is_named_so = _EXPERTS.search(name) or (_EXPERTS.search(type(layer).__name__) and not any(layer.children()))
        if is_named_so and holders.isdisjoint(lineage(name)) and elements(layer.parameters()):
            holders.add(name)
            count = _count_of(layer)
            # The router stands beside the experts, or beside the module that holds them.
            near = (
                [few for where, few, many in trace.choices if many == count and above in lineage(where)]
                for above in list(lineage(name))[-2:-4:-1]
            )
            if not (picks := next(filter(None, near), None)):
                return None
            idle += elements(layer.parameters()) * (count - picks[-1]) // count
    return idle


def _count_of(experts: nn.Module) -> int:
    if isinstance(experts, nn.ModuleList | nn.ModuleDict):
        return len(experts)
    return getattr(experts, "num_experts", None) or len(next(experts.parameters()))
