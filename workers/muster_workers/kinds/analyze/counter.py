"""Counts multiply-accumulates by watching the operators of one forward pass."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

Rule = Callable[[Sequence[Any], Any], int]
"""From an operator's arguments and output to its MACs."""


def _product(left: int) -> Rule:
    """Each element of the output is one dot product along the left operand's last axis."""
    return lambda args, out: int(out.numel() * args[left].size(-1))


def _convolution(args: Sequence[Any], out: Tensor) -> int:
    source, weight, transposed = args[0], args[1], args[6]
    return int((source if transposed else out).numel() * math.prod(weight.shape[1:]))


_RULES: dict[str, Rule] = {
    **{f"aten.{name}": _product(0) for name in ("mm", "bmm", "mv", "dot", "vdot", "_int_mm")},
    **{f"aten.{name}{tail}": _product(1) for name in ("addmm", "baddbmm", "addmv") for tail in ("", "_")},
    "aten.addbmm": lambda args, out: int(args[1].numel() * args[2].size(-1)),
    "aten.convolution": _convolution,
    "aten._convolution": _convolution,
}

# ATen's operators are known by name. Any other library's may hold anything.
_MAY_HOLD_MATRIX_WORK = re.compile(
    r"mm(_|$)|matmul|conv(?!ert)|attention|transformer|rnn|lstm|gru|_linear$|_trilinear|linalg_(?!vector_norm)"
    r"|dist|solve|cholesky|fft|addr"
)
_HARMLESS = re.compile(r"(prim|prims|profiler)\.|torchvision\.(nms|(ps_)?roi_)")


@dataclass
class Count:
    own_macs: Counter[str] = field(default_factory=Counter)
    """By the name of the innermost module that was running."""
    calls: Counter[str] = field(default_factory=Counter)
    uncounted_ops: Counter[str] = field(default_factory=Counter)
    activations: int = 0
    """The elements of all tensors that the pass made."""


class _Watcher(TorchDispatchMode):
    def __init__(self, on_operator: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.count = Count()
        self._running = [""]
        self._on_operator = on_operator

    def enter(self, name: str, *_: object) -> None:
        self._running.append(name)
        self.count.calls[name] += 1

    def leave(self, *_: object) -> None:
        self._running.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = str(func.overloadpacket)
        if func.namespace == "aten" and name not in _RULES:
            with self:  # under inference_mode, `linear` and its like arrive whole
                out = func.decompose(*args, **kwargs or {})
            if out is not NotImplemented:
                return out
        out = func(*args, **kwargs or {})
        if isinstance(out, Tensor) and not (func.is_view or name.endswith("_")):
            self.count.activations += out.numel()
        if name in _RULES:
            self.count.own_macs[self._running[-1]] += _RULES[name](args, out)
        elif _MAY_HOLD_MATRIX_WORK.search(name) if func.namespace == "aten" else not _HARMLESS.match(name):
            self.count.uncounted_ops[name] += 1
        self._on_operator()
        return out


def count_macs(module: nn.Module, forward: Callable[[], object], on_operator: Callable[[], None]) -> Count:
    watcher = _Watcher(on_operator)
    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(layer.register_forward_pre_hook(partial(watcher.enter, name)))
                hooks.enter_context(layer.register_forward_hook(watcher.leave, always_call=True))
        with torch.no_grad(), _unfused(), watcher:
            forward()
    return watcher.count


@contextmanager
def _unfused() -> Iterator[None]:
    """Make attention, transformer layers and RNNs run as the matrix products that they stand for."""
    fast_path, mkldnn = torch.backends.mha.get_fastpath_enabled(), torch.backends.mkldnn.enabled
    torch.backends.mha.set_fastpath_enabled(False)
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        torch.backends.mkldnn.enabled = mkldnn
