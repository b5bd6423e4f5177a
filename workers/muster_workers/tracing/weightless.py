"""Models whose tensors have shapes and no data."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode

from muster_workers.tracing.tensors import storage_of

_CPU = torch.device("cpu")
_CREATORS = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.randint, torch.eye}
_SMALL_ELEMENTS = 2**14


class AllOnTheCpu(TorchFunctionMode):
    """Notes the device that code asks for, and leaves the tensor on the CPU. Large ones go to `large_on`.

    Under `torch.device("meta")` a constructor could neither read a small tensor's values nor place a layer.
    """

    def __init__(self, large_on: str) -> None:
        super().__init__()
        self._large_on = large_on
        self._asked_for: dict[int, tuple[torch.device, object]] = {}

    def device_of(self, tensor: Tensor) -> torch.device:
        return self._asked_for.get(storage_of(tensor), (_CPU,))[0]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CREATORS and "out" not in kwargs:
            is_large = func(*args, **kwargs | {"device": "meta"}).numel() > _SMALL_ELEMENTS
            made = func(*args, **kwargs | {"device": self._large_on if is_large else "cpu"})
            return self._noted(made, torch.device(kwargs.get("device") or "cpu"))
        if func in (Tensor.cpu, Tensor.cuda):
            index = next((each for each in (*args[1:], *kwargs.values()) if isinstance(each, int)), 0)
            return self._noted(args[0], _CPU if func is Tensor.cpu else torch.device("cuda", index))
        if func is Tensor.to and "copy" not in kwargs:
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            return self._noted(args[0].to(dtype or args[0].dtype), device or self.device_of(args[0]))
        if func == Tensor.device.__get__ and args[0].is_meta:
            return self.device_of(args[0])
        out = func(*args, **kwargs)
        if func is Tensor.__deepcopy__ or func is Tensor.clone:
            return self._noted(out, self.device_of(args[0]))
        return out

    def _noted(self, tensor: Tensor, device: torch.device) -> Tensor:
        if device == _CPU:
            self._asked_for.pop(storage_of(tensor), None)
        else:  # with the storage, so that its address is not used again
            self._asked_for[storage_of(tensor)] = device, tensor.untyped_storage()
        return tensor


def make_fake(module: nn.Module) -> FakeTensorMode:
    """Turns its tensors into fake ones on the CPU, and gives the mode in which it then runs.

    Libraries skip their checks of a mask's values when they see fake tensors, which they do not for meta ones.
    """
    mode, made = FakeTensorMode(allow_non_fake_inputs=True), dict[int, tuple[Tensor, Tensor]]()

    def fake(tensor: Tensor) -> Tensor:
        if id(tensor) not in made:
            stand_in: Tensor = FakeTensor(mode, torch.empty_like(tensor.detach(), device="meta"), _CPU)
            if isinstance(tensor, nn.Parameter):
                stand_in = nn.Parameter(stand_in, tensor.requires_grad)
            made[id(tensor)] = stand_in, tensor
        return made[id(tensor)][0]

    for layer in module.modules():
        for holder in (layer._parameters, layer._buffers, vars(layer)):
            for name, value in list(holder.items()):
                if isinstance(value, Tensor):
                    holder[name] = fake(value)  # type: ignore[assignment]
    return mode
