"""Images of any mode, from bytes to what models take."""

import io

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

from muster.wire import limits
from muster_workers.data.places import Unreadable

_TOO_MANY_PIXELS = f"the image has more than the limit of {limits.IMAGE_PIXELS:,} pixels"
# Not all that Pillow knows: it would hand PostScript to Ghostscript, which runs it.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")


class NotAnImage(Unreadable):
    pass


def decode_image(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > limits.IMAGE_PIXELS:
            raise Unreadable(_TOO_MANY_PIXELS)
        if max(image.size) > limits.IMAGE_ASPECT * min(image.size):
            raise Unreadable(f"one side of the image is over the limit of {limits.IMAGE_ASPECT:,} times the other")
        image.load()
    except UnidentifiedImageError:
        raise NotAnImage(f"it is not an image in one of {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise Unreadable(_TOO_MANY_PIXELS) from None
    except (OSError, ValueError, SyntaxError) as error:
        raise Unreadable(f"the image is damaged ({error})") from None
    return image


def in_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I;16"):  # which PIL would clip at 255, turning most of it white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image if image.mode == mode else image.convert(mode)


def mode_for(channels: int | None) -> str | None:
    return {1: "L", 3: "RGB", 4: "RGBA"}.get(channels or 0)


def to_unit_tensor(image: Image.Image, channels: int | None) -> torch.Tensor:
    """Channels first, from 0 to 1. Unless `channels` says otherwise, grey has one and the rest three."""
    mode = mode_for(channels) or ("L" if Image.getmodebase(image.mode) == "L" else "RGB")
    pixels = np.atleast_3d(np.array(in_mode(image, mode)))
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous() / 255
