"""Images of any mode, as models take them."""

import numpy as np
import torch
from PIL import Image

from muster_workers.data.images import in_mode


def mode_for(channels: int | None) -> str | None:
    return {1: "L", 3: "RGB", 4: "RGBA"}.get(channels or 0)


def to_unit_tensor(image: Image.Image, channels: int | None) -> torch.Tensor:
    """Channels first, from 0 to 1. Unless `channels` says otherwise, grey has one and the rest three."""
    mode = mode_for(channels) or ("L" if Image.getmodebase(image.mode) == "L" else "RGB")
    pixels = np.atleast_3d(np.array(in_mode(image, mode)))
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous() / 255
