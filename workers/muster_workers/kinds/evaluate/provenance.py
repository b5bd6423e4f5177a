"""What a result was computed with."""

import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

_LIBRARIES = {"hf": ("transformers", "tokenizers"), "timm": ("timm", "torchvision"), "torchvision": ("torchvision",)}


@cache
def versions(source: str) -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("muster-jobs", "torch", "numpy", "pillow", *_LIBRARIES.get(source, ())):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found | ({"cuda": torch.version.cuda} if torch.version.cuda and torch.cuda.is_initialized() else {})


def hardware(devices: list[torch.device]) -> str:
    if devices[0].type == "cpu":
        return f"cpu ({_processor()}, {torch.get_num_threads()} thread(s))"
    return f"{devices[0].type} ({len(devices)} x {torch.get_device_module(devices[0]).get_device_name(devices[0])})"


@cache
def _processor() -> str:
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.machine()
