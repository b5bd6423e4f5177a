"""What a result was computed with."""

import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

import torch

_LIBRARIES = {"hf": ("transformers", "tokenizers"), "timm": ("timm", "torchvision"), "torchvision": ("torchvision",)}


@cache
def versions(source: str) -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("muster-jobs", "torch", "numpy", "pillow", *_LIBRARIES.get(source, ())):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found | ({"cuda": torch.version.cuda} if torch.version.cuda and torch.cuda.is_initialized() else {})
