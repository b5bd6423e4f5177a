"""Verifies an image, and resizes it."""

import io
import math
import threading
from contextlib import nullcontext
from typing import NamedTuple

from PIL import Image

from muster.wire import limits
from muster.wire.kinds.download import Resize
from muster_workers.data import shards
from muster_workers.data.cell_refs import Unreadable
from muster_workers.data.images.decoding import EncodedImage, in_mode
from muster_workers.kinds.download.outcomes import Filtered
from muster_workers.kinds.download.resampling import resampled
from muster_workers.net.errors import FetchError

NOT_IMAGE = "not_image"

_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2"}
_HUGE_PIXELS = 2**24
_huge_image_lock = threading.Lock()


class ProcessedImage(NamedTuple):
    extension: str
    columns: dict[str, int]
    resized: bytes | None


def process_image(
    data: bytes, resize: Resize | None, min_size: int | None = None, max_aspect_ratio: float | None = None
) -> ProcessedImage:
    """Return the image's extension and sizes, and its resized bytes if asked.

    Raise `FetchError` if it is no image, and `Filtered` if its sides rule it out.
    """
    try:
        encoded = EncodedImage(data)
        _check_sides(min(encoded.size), max(encoded.size), min_size, max_aspect_ratio)
        with _huge_image_lock if math.prod(encoded.size) > _HUGE_PIXELS else nullcontext():
            return _processed(encoded, resize)
    except Filtered:
        raise
    except Unreadable as error:
        raise FetchError(NOT_IMAGE, str(error)) from None
    except Exception as error:  # Pillow raises all sorts on damaged files
        raise FetchError(NOT_IMAGE, f"the image is damaged ({error})") from None


def _check_sides(shorter: int, longer: int, min_size: int | None, max_ratio: float | None) -> None:
    if min_size and shorter < min_size:
        raise Filtered("too_small", f"its shorter side has {shorter} pixels, and `min_size` is {min_size}")
    if max_ratio and longer / shorter > max_ratio:
        raise Filtered("aspect_ratio", f"its sides are {longer} to {shorter}, and `max_aspect_ratio` is {max_ratio:g}")


def _processed(encoded: EncodedImage, resize: Resize | None) -> ProcessedImage:
    if resize is None:
        encoded.verify()
        return ProcessedImage(
            _EXTENSIONS.get(encoded.format, encoded.format.lower()), _sizes(encoded.size, encoded), None
        )
    image = in_mode(encoded.decode(least_side=resize.size), "RGB")
    resized, file = _resized(image, *encoded.size, resize), io.BytesIO()
    resized.info.clear()  # Pillow would write a comment or a colour profile that it found there
    resized.save(file, "JPEG" if resize.format == "jpg" else resize.format, quality=resize.quality)
    return ProcessedImage(resize.format, _sizes(resized.size, encoded), file.getvalue())


def _sizes(stored: tuple[int, int], original: EncodedImage) -> dict[str, int]:
    return dict(zip(shards.IMAGE_COLUMNS, (*stored, *original.size), strict=True))


def _resized(image: Image.Image, width: int, height: int, resize: Resize) -> Image.Image:
    """Return the resized image. `width` and `height` are the original's, which may have been decoded smaller."""
    side = (min if resize.mode in ("keep_ratio", "center_crop") else max)(width, height)
    scale = min(resize.size / side, 1) if resize.only_if_bigger else resize.size / side
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    if resize.mode == "center_crop":
        side = min(image.size)
        left, top = (image.width - side) // 2, (image.height - side) // 2
        return resampled(image.crop((left, top, left + side, top + side)), (min(size), min(size)))
    if size[0] * size[1] > limits.IMAGE_PIXELS:
        raise Unreadable(f"resized, it would have more than the limit of {limits.IMAGE_PIXELS:,} pixels")
    image = resampled(image, size)
    if resize.mode != "border":
        return image
    square = Image.new("RGB", (resize.size, resize.size), "white")
    square.paste(image, ((resize.size - size[0]) // 2, (resize.size - size[1]) // 2))
    return square
