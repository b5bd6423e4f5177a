"""Compares a checkpoint's tensors with those that the model has."""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from muster.wire.check import Mismatch
from muster_workers.models.weights import Expected
from muster_workers.tracing.tensors import dtype_name

_SCANNED_AT_ONCE = 2**22


class Fit(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    wrong_shapes: list[Mismatch]
    wrong_dtypes: list[Mismatch]

    @property
    def can_load(self) -> bool:
        return not (self.missing or self.unexpected or self.wrong_shapes)


def fit_of(state: Mapping[str, Any], expected: Expected) -> Fit:
    unexpected = [name for name in state if name not in expected.tensors and not expected.may_add(name)]
    fit = Fit(expected.missing_from(state), sorted(unexpected), [], [])
    for name, own in expected.tensors.items():
        if name not in state or not isinstance(own, Tensor) or nn.parameter.is_lazy(own):
            continue
        if not isinstance(found := state[name], Tensor):
            fit.wrong_shapes.append(Mismatch(name=name, expected=list(own.shape), found=f"a {type(found).__name__}"))
        elif found.shape != own.shape:
            fit.wrong_shapes.append(Mismatch(name=name, expected=list(own.shape), found=list(found.shape)))
        elif found.dtype != own.dtype:
            fit.wrong_dtypes.append(Mismatch(name=name, expected=dtype_name(own.dtype), found=dtype_name(found.dtype)))
    return fit


def non_finite(tensors: Mapping[str, Any], masks: Container[str], beat: Callable[[], None]) -> list[str]:
    """In `masks` minus infinity is at home."""

    def is_sound(name: str, piece: Tensor) -> bool:
        beat()
        return bool((piece < torch.inf if name in masks and not piece.is_complex() else piece.isfinite()).all())

    return [
        name
        for name, tensor in tensors.items()
        if isinstance(tensor, Tensor)
        and (tensor.is_floating_point() or tensor.is_complex())
        and not all(is_sound(name, piece) for piece in pieces_of(tensor))
    ]


def pieces_of(tensor: Tensor) -> Iterator[Tensor]:
    """Flat, small, and in a dtype that the CPU can compute with."""
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    for piece in dense.detach().reshape(-1).split(_SCANNED_AT_ONCE):
        yield piece.float() if piece.is_floating_point() and piece.itemsize < 4 else piece
