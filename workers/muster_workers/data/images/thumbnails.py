"""Makes the small images that reports show."""

import io

from PIL import Image

from muster_workers.data.images.decoding import in_mode

SIDE = 192


def thumbnail(image: Image.Image) -> bytes:
    """Return a JPEG of a decoded image, whose longer side is `SIDE`. A tiny image keeps its pixels visible."""
    scale = SIDE / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    resampling = Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BILINEAR
    return as_jpeg(in_mode(image, "RGB").resize(size, resampling))


def as_jpeg(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=80, comment=b"")
    return file.getvalue()
