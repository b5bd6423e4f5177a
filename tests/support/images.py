"""Small images, and what a plain loop makes of them."""

import io

import pytest
import torch
from PIL import Image

from tests.support.site import png

IMAGES = [png(number, (8 + number % 2, 8)) for number in range(21)]  # of two sizes


def plain_loop(model, samples):
    """Each sample's class and probability, one at a time."""
    with torch.no_grad():
        best = [model(sample).softmax(-1)[0].max(0) for sample in samples]
    return [(int(each.indices), pytest.approx(float(each.values), rel=1e-3)) for each in best]


def predicted(ended):
    return [(row["prediction"], row["score"]) for row in ended.rows("predictions.parquet")]


def opened(images=IMAGES):
    return [Image.open(io.BytesIO(image)) for image in images]


def image_table(folder, images=IMAGES, label=lambda number: number % 7):
    (folder / "my images").mkdir()
    for number, image in enumerate(images):
        (folder / "my images" / f"{number}.png").write_bytes(image)
    rows = "".join(f"my images/{number}.png,{label(number)}\n" for number in range(len(images)))
    (folder / "images.csv").write_text("image,label\n" + rows)
    return {"task": "image-classification", "data": str(folder / "images.csv")}
