"""Runs large linear layers on oneDNN where the CPU has AVX-512.

In float32 torch would use MKL, which leaves AVX-512 unused on AMD's CPUs. With only AVX2, MKL is the faster by a sixth.
"""

import torch
from torch import Tensor, nn

from muster_workers.base.torch_internals import has_onednn_linear, onednn_linear

_FEWEST_WEIGHTS = 2**18  # oneDNN sets up a kernel for each new shape, which costs a small layer more than it saves.


def use_for_linear_layers(module: nn.Module) -> None:
    """Replace the module's large linear layers by ones that have the same weights and hooks."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not has_onednn_linear():
        return
    for name, layer in list(module.named_modules(remove_duplicate=False)):
        if type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and layer.weight.numel() >= _FEWEST_WEIGHTS:
            module.set_submodule(name, _Linear(layer))


class _Linear(nn.Linear):
    def __init__(self, original: nn.Linear) -> None:
        vars(self).update(vars(original))

    def forward(self, input: Tensor) -> Tensor:
        is_plain = input.is_cpu and input.dtype == self.weight.dtype == torch.float32 and input.ndim > 1
        if not is_plain or not input.numel() or torch.is_grad_enabled():
            return super().forward(input)
        return onednn_linear(input, self.weight, self.bias)
