"""Looks for forbidden operators in a traced pass."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import nn

from muster.wire.base import suggestion
from muster_workers.failures import BadInput
from muster_workers.tracing.trace import Trace

_MOST_MODULES = 10


def forbidden_in(names: Sequence[str], module: nn.Module, trace: Trace) -> dict[str, list[str]]:
    """For each name that the pass uses, the first modules that do. A name that means nothing is refused."""
    layers = dict(module.named_modules())
    users: dict[str, set[str]] = {}
    for operator, where in trace.used:
        users.setdefault(_plain(operator), set()).add(where)
    for where, layer in layers.items():
        for base in type(layer).__mro__:
            users.setdefault(base.__name__, set()).update([where] * (where in trace.module_calls))
    found = {}
    for name in names:
        if (plain := _plain(name)) not in users and plain not in _known_to_torch():
            raise BadInput(f"`forbidden_ops`: torch has no {name!r}{suggestion(plain, {*users, *_known_to_torch()})}")
        if using := users.get(plain):
            found[name] = [where or "(model)" for where in layers if where in using][:_MOST_MODULES]
    return found


def _plain(name: str) -> str:
    """`aten::relu_`, `torch.ops.aten.relu.default` and `F.relu` all mean `relu`."""
    steps = name.replace("::", ".").removeprefix("torch.ops.").split(".")
    has_overload = len(steps) == 3 and steps[0] != "torch"
    return steps[1 if has_overload else -1].strip("_")


@cache
def _known_to_torch() -> set[str]:
    operators = torch._C._dispatch_get_all_op_names()
    return set(map(_plain, (*operators, *dir(torch), *dir(torch.Tensor), *dir(nn), *dir(nn.functional))))
