"""Resized images beside Pillow's Lanczos filter on the whole original."""

import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

from muster.wire.kinds.download import Resize
from muster_workers.kinds.download.images import process_image
from tests.support.images import encoded


def psnr(first, second):
    return 10 * np.log10(255**2 / np.mean((np.asarray(first, float) - np.asarray(second, float)) ** 2))


@pytest.mark.parametrize("name", ["china.jpg", "flower.jpg"])
@pytest.mark.parametrize("mode", ["keep_ratio", "center_crop"])
@pytest.mark.parametrize("size", [512, 256, 195, 104, 52])
def test_a_resized_photograph_differs_little_from_lanczos(name, mode, size):
    jpeg = encoded(Image.fromarray(load_sample_image(name)[:416]), quality=95)
    ours = Image.open(io.BytesIO(process_image(jpeg, Resize(size=size, mode=mode, format="png")).resized))
    original = Image.open(io.BytesIO(jpeg))
    if mode == "center_crop":
        expected = ImageOps.fit(original, (size, size), Image.Resampling.LANCZOS)
    else:
        expected = original.resize((round(640 * size / 416), size), Image.Resampling.LANCZOS)
    is_decoded_smaller = size <= 416 / 2
    assert psnr(ours, expected) > (31 if is_decoded_smaller else 38)


@pytest.mark.parametrize("mode", ["keep_ratio", "center_crop"])
@pytest.mark.parametrize("size", [256, 200, 100, 53])
def test_nothing_moves_by_a_pixel_though_a_jpeg_is_decoded_smaller(mode, size):
    (original := Image.new("L", (643, 427))).paste(255, (480, 370, 520, 410))
    resized = process_image(encoded(original, quality=100), Resize(size=size, mode=mode, format="png")).resized
    weights = np.asarray(Image.open(io.BytesIO(resized)).convert("L"), float)
    centre = [np.average(axis + 0.5, weights=weights) for axis in np.indices(weights.shape)]
    cropped = (643 - 427) / 2 if mode == "center_crop" else 0
    assert centre == pytest.approx([390 * size / 427, (500 - cropped) * size / 427], abs=1)


def test_a_processor_without_vector_instructions_gives_the_same_pixels(monkeypatch):
    program = """
import sys
from muster.wire.kinds.download import Resize
from muster_workers.kinds.download.images import process_image
sys.stdout.buffer.write(process_image(sys.stdin.buffer.read(), Resize(size=256)).resized)
"""
    jpeg = encoded(Image.fromarray(load_sample_image("china.jpg")))
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    plain = subprocess.run([sys.executable, "-c", program], input=jpeg, capture_output=True, check=True).stdout
    assert plain == process_image(jpeg, Resize(size=256)).resized
