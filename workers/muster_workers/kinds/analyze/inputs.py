"""The tensors that a model is run on."""

from collections.abc import Sequence
from typing import Any

import torch

from muster.wire.analyze import InputSpec


def make_tensors(specs: Sequence[InputSpec], device: str) -> list[torch.Tensor]:
    """Seeded noise, and ones where noise would be an index out of range or a hole in a mask."""
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.ones(spec.shape, dtype=getattr(torch, spec.dtype), device=device) for spec in specs]
    for tensor in tensors:
        if tensor.is_floating_point() and device != "meta":
            tensor.uniform_(generator=generator)
    return tensors


def as_arguments(specs: Sequence[InputSpec], tensors: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    pairs = list(zip(specs, tensors, strict=True))
    return (
        tuple(tensor for spec, tensor in pairs if not spec.name),
        {spec.name: tensor for spec, tensor in pairs if spec.name},
    )


def described(specs: Sequence[InputSpec]) -> str:
    return ", ".join(f"{spec.name or 'input'} {spec.dtype}{spec.shape}" for spec in specs)
