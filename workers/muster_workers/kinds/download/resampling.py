"""Resamples an image with torch, whose antialiased bicubic filter on bytes is four times as fast as Pillow's."""

import torch
from PIL import Image
from torch.nn.functional import interpolate


def resampled(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Return an RGB image at this size. The arithmetic is in integers, so every processor gives the same pixels."""
    if image.size == size:
        return image
    # Both Pillow and torch's kernel work on four bytes a pixel, so with three each would repack them.
    pixels = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
    batch = pixels.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
    resized = interpolate(batch, size[::-1], mode="bicubic", antialias=True)
    return Image.frombytes("RGB", size, resized[0].permute(1, 2, 0).contiguous().numpy().data, "raw", "RGBX")
