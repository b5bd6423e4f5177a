"""A model that gives each sample a logit for each class."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from muster_workers.base.torch_internals import TorchDispatchMode
from muster_workers.models.pytorch.encoder import LoadedEncoder

# Beyond these, float32 rounds a probability to 0 or 1, whose logit is infinite.
_LEAST_PROBABILITY, _MOST_PROBABILITY = torch.finfo(torch.float32).tiny, 1 - 2**-24
_ACTIVATIONS_KEPT = 2


class Logits(NamedTuple):
    values: torch.Tensor
    """The logits in float64 on the CPU, with a row for each sample and two or more columns."""
    from_probabilities: bool


@dataclass(kw_only=True)
class LoadedClassifier(LoadedEncoder):
    classes: list[str] | None
    _activations: list[str | None] = field(default_factory=list)
    """Once it is known, a list of one item: the name of the final activation, or None."""

    def logits(self, collated: Any, outputs: torch.Tensor) -> Logits:
        """Return a logit for each class, whether the batch's outputs are those, probabilities or a single value."""
        values = outputs.to(torch.float64)
        activation = self._final_activation(collated) if bool(((values >= 0) & (values <= 1)).all()) else None
        if activation == "softmax":
            values = values.clamp(min=_LEAST_PROBABILITY).log()
        elif activation == "sigmoid":
            values = values.clamp(_LEAST_PROBABILITY, _MOST_PROBABILITY).logit()
        if values.size(1) == 1:  # The softmax of (0, x) is (1 - sigmoid(x), sigmoid(x)).
            values = torch.cat([torch.zeros_like(values), values], dim=1)
        return Logits(values, activation is not None)

    def _final_activation(self, collated: Any) -> str | None:
        """Return "softmax" or "sigmoid" if one of them gives the outputs, which their values alone cannot show.

        This runs once, in a pass of its own, since watching the operators may change the last bits of the result.
        """
        if not self._activations:
            with _Activations() as watched:
                values = self.outputs(collated)
            self._activations.append(watched.producing(values))
        return self._activations[0]


class _Activations(TorchDispatchMode):
    """Remembers the results of the last few softmaxes and sigmoids."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._results: deque[tuple[str, torch.Tensor]] = deque(maxlen=_ACTIVATIONS_KEPT)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if (name := func.overloadpacket.__name__.strip("_")) in ("softmax", "sigmoid"):
            self._results.append((name, result))
        return result

    def producing(self, values: torch.Tensor) -> str | None:
        """Return the name of the activation whose results hold all the values of a sample."""
        for name, result in reversed(self._results):
            if torch.isin(values.double(), result.double()).all(dim=1).any():
                # One column of a softmax is the probability of one of two classes, as a sigmoid's result is.
                return name if values.size(1) > 1 else "sigmoid"
        return None
