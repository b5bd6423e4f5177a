"""Reads and decodes the samples of one unit."""

import io
from collections.abc import Iterator, Sequence
from itertools import groupby

from PIL import Image, UnidentifiedImageError

from muster.wire import limits
from muster.wire.evaluate import Task
from muster_workers.data.inputs import Inputs
from muster_workers.failures import BadInput
from muster_workers.kinds.evaluate.samples import Sample


class Unreadable(str):
    """Why a sample cannot be scored."""


_TOO_LARGE = Unreadable(f"it is over a sample's limit of {limits.SAMPLE_BYTES >> 20} MiB")
_TOO_MANY_PIXELS = Unreadable(f"the image has more than the limit of {limits.IMAGE_PIXELS:,} pixels")
# Not all that Pillow knows: it would hand PostScript to Ghostscript, which runs it.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")


def decode_all(samples: Sequence[Sample], task: Task, inputs: Inputs) -> Iterator[Image.Image | str | Unreadable]:
    for sample, content in zip(samples, _contents(samples, inputs), strict=True):
        if not sample.label:
            yield Unreadable("it has no label")
        elif not isinstance(content, bytes):
            yield content
        else:
            yield _image(content) if task == "image-classification" else _text(content)


def _contents(samples: Sequence[Sample], inputs: Inputs) -> Iterator[bytes | str | Unreadable]:
    def source(sample: Sample) -> tuple[str | None, bool, bool]:
        return sample.uri, sample.offset is not None, (sample.size or 0) > limits.SAMPLE_BYTES

    for (uri, in_shard, too_large), run in groupby(samples, source):
        if uri is None:
            yield from (Unreadable("it names no file") if each.text is None else each.text for each in run)
        elif too_large:
            yield from (_TOO_LARGE for _ in run)
        elif in_shard:
            yield from _slices(inputs, uri, [(each.offset or 0, each.size or 0) for each in run])
        else:
            yield from [_whole(inputs, uri)] * len(list(run))


def _whole(inputs: Inputs, uri: str) -> bytes | Unreadable:
    content = bytearray()
    try:
        for chunk in inputs.stream(uri):
            content += chunk
            if len(content) > limits.SAMPLE_BYTES:
                return _TOO_LARGE
    except (BadInput, ValueError) as error:
        return Unreadable(error)
    return bytes(content)


def _slices(inputs: Inputs, uri: str, spans: list[tuple[int, int]]) -> Iterator[bytes]:
    """Cut ascending (offset, size) spans from one ranged read."""
    position = spans[0][0]
    chunks, buffer = inputs.stream(uri, position, sum(spans[-1])), bytearray()
    for offset, size in spans:
        while position + len(buffer) < offset + size:
            buffer += next(chunks)
        yield bytes(buffer[offset - position : offset - position + size])
        del buffer[: offset - position + size]
        position = offset + size


def _image(data: bytes) -> Image.Image | Unreadable:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > limits.IMAGE_PIXELS:
            return _TOO_MANY_PIXELS
        if max(image.size) > limits.IMAGE_ASPECT * min(image.size):
            return Unreadable(f"one side of the image is over the limit of {limits.IMAGE_ASPECT:,} times the other")
        image.load()
    except UnidentifiedImageError:
        return Unreadable(f"it is not an image in one of {', '.join(_FORMATS)}")
    except Image.DecompressionBombError:
        return _TOO_MANY_PIXELS
    except (OSError, ValueError, SyntaxError) as error:
        return Unreadable(f"the image is damaged ({error})")
    return image


def _text(data: bytes) -> str | Unreadable:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return Unreadable("it is not UTF-8 text")
