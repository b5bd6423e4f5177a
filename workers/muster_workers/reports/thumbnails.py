import io

from PIL import Image, ImageOps

from muster_workers.data.images import in_mode

_SIDE = 192


def thumbnail(image: Image.Image) -> bytes:
    """A JPEG that fills a square of fixed size on its longer side. A tiny image keeps its pixels visible."""
    is_tiny = max(image.size) < _SIDE / 2
    image.draft(None, (_SIDE, _SIDE))
    scale = _SIDE / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    resampling = Image.Resampling.NEAREST if is_tiny else Image.Resampling.BILINEAR
    ImageOps.exif_transpose(in_mode(image, "RGB").resize(size, resampling)).save(
        file := io.BytesIO(), "JPEG", quality=80
    )
    return file.getvalue()
