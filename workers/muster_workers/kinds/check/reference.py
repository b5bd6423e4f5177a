"""Whether a checkpoint can have come from another by pruning or by a change of dtype."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from muster.wire.check import Consistency, Mismatch
from muster_workers.kinds.check.fit import pieces_of
from muster_workers.tracing.tensors import dtype_name


def compare(
    state: Mapping[str, Any], reference: Mapping[str, Any], beat: Callable[[], None]
) -> tuple[Consistency, list[Mismatch]]:
    relations, faults = Counter(removed=len(reference.keys() - state.keys())), []
    for name, tensor in state.items():
        if isinstance(tensor, Tensor):
            original = reference.get(name)
            # A tied weight may stand under another of its names there.
            tied = (each for each in reference.values() if isinstance(each, Tensor) and each.shape == tensor.shape)
            candidates = [original] if isinstance(original, Tensor) else tied
            verdicts = [_relation(name, tensor, each) for each in candidates]
            verdict = next((each for each in verdicts if isinstance(each, str)), None)
            if original is None and verdict not in ("identical", "cast"):
                faults.append(Mismatch(name=name, expected="nothing, as in the reference", found=list(tensor.shape)))
            elif verdict is None:
                faults += [each for each in verdicts if isinstance(each, Mismatch)]
            else:
                relations[verdict] += 1
            beat()
    return Consistency(**relations, inconsistent=len(faults)), faults


def _relation(name: str, tensor: Tensor, original: Tensor) -> str | Mismatch:
    if tensor.shape != original.shape:
        if _is_slice(tensor, original):
            return "sliced"
        return Mismatch(
            name=name,
            expected=f"a part of the reference's {list(original.shape)}",
            found=f"other values, in {list(tensor.shape)}",
        )
    zeroed = changed = 0
    largest = 0.0
    for new, old in zip(pieces_of(tensor), pieces_of(original), strict=True):
        if tensor.is_floating_point():
            old = old.to(tensor.dtype).to(new.dtype)
        differs = (new != old) & ~(new.isnan() & old.isnan())
        wrong = differs & (new != 0)
        zeroed, changed = zeroed + int(differs.sum()), changed + int(wrong.sum())
        largest = max(largest, float((new[wrong].double() - old[wrong].double()).abs().max()) if wrong.any() else 0)
    if changed:
        expected = f"the reference's values as {dtype_name(tensor.dtype)}, or zeros"
        return Mismatch(
            name=name, expected=expected, found=f"{changed:,} of {tensor.numel():,} differ, by up to {largest:.3g}"
        )
    return "zeroed" if zeroed else "identical" if tensor.dtype == original.dtype else "cast"


def _is_slice(tensor: Tensor, original: Tensor) -> bool:
    """Whether it is what is left, in order, after some rows, columns or channels were taken out."""
    if tensor.ndim != original.ndim or any(new > old for new, old in zip(tensor.shape, original.shape, strict=True)):
        return False
    last_cut = max(axis for axis in range(tensor.ndim) if tensor.size(axis) != original.size(axis))
    return not tensor.numel() or _is_within(_as_cells(tensor, last_cut), _as_cells(original.to(tensor.dtype), last_cut))


def _as_cells(tensor: Tensor, last_axis: int) -> Any:
    """An array of one bytes value for all that lies beyond the axis, so that it is compared at once."""
    raw = tensor.detach().contiguous().reshape(*tensor.shape[: last_axis + 1], -1).view(torch.uint8).numpy()
    return raw.view(f"V{raw.shape[-1]}")[..., 0]


def _is_within(part: Any, whole: Any) -> bool:
    if part.ndim == 1:
        left = iter(whole.tolist())
        return all(cell in left for cell in part.tolist())
    rows = iter(whole)
    return all(any(_is_within(row, candidate) for candidate in rows) for row in part)
