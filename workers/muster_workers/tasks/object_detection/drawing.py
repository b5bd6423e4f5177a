"""Draws an image with its boxes, for the report."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from muster_workers.data.images.decoding import in_mode
from muster_workers.data.images.thumbnails import as_jpeg

_SIDE, _LINE = 640, 16
_COLOURS = {"right": "#17913f", "missed": "#2f72d6", "wrong": "#e0262e"}


class Drawn(NamedTuple):
    bbox: Sequence[float]
    verdict: str
    text: str


def with_boxes(image: Image.Image, boxes: Sequence[Drawn]) -> bytes:
    scale, font = _SIDE / max(image.size), ImageFont.load_default(14)
    image = in_mode(image, "RGB").resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
    pen, corners = ImageDraw.Draw(image), []
    for (left, top, width, height), verdict, _ in boxes:
        edges = (left, top, left + max(width, 0), top + max(height, 0))
        corners.append([min(max(edge * scale, 0), side - 1) for edge, side in zip(edges, image.size * 2, strict=True)])
        pen.rectangle(corners[-1], outline=_COLOURS[verdict], width=2)
    written: list[Sequence[float]] = []
    # In a crowded image, a name gives way to those of mistakes and to earlier ones.
    for (left, top, _, bottom), (_, verdict, text) in sorted(
        zip(corners, boxes, strict=True), key=lambda each: each[1].verdict == "right"
    ):
        length = pen.textlength(text := " ".join(text[:30].split()), font) + 4
        left = max(min(left, image.width - length), 0)
        rows = (max(top - _LINE, 0), min(bottom, image.height - _LINE))
        places = ((left, row, left + length, row + _LINE) for row in rows)
        if place := next((each for each in places if not any(_overlap(each, other) for other in written)), None):
            written.append(place)
            pen.rectangle(place, _COLOURS[verdict])
            pen.text((left + 2, place[1]), text, "white", font)
    return as_jpeg(image)


def _overlap(one: Sequence[float], other: Sequence[float]) -> bool:
    return all(one[side] < other[side + 2] and other[side] < one[side + 2] for side in (0, 1))
