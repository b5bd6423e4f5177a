"""A warm evaluation, from submit to result, beside the loop alone of a plain script on the same cores."""

import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image
from sklearn.datasets import load_sample_images

from tests.support.needs import public_data
from tests.support.service import Service

PEER = Path(__file__).with_name("peers") / "plain_evaluation.py"
CORES = len(os.sched_getaffinity(0))
ROUNDS = 3


def jpegs(folder):
    """1,000 crops of scikit-learn's two photographs, at ImageNet's usual 500 x 375."""
    dice, photos = np.random.default_rng(0), load_sample_images().images
    for number in range(1000):
        top, left = dice.integers(50), dice.integers(140)
        (folder / str(number // 100)).mkdir(parents=True, exist_ok=True)
        crop = Image.fromarray(photos[number % 2][top : top + 375, left : left + 500])
        crop.save(folder / f"{number // 100}/{number:04}.jpg", quality=90)
    return folder


def race(client, model, task, data):
    """The median seconds of the plain loop and of the job. They take turns, after a round that is not counted."""
    command, seconds = [sys.executable, PEER, model, data], []
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as peer:
        for _ in range(1 + ROUNDS):
            print(file=peer.stdin, flush=True)
            plain_s, *predictions = peer.stdout.readline().split()
            started = time.perf_counter()
            job = client.evaluate(model, task, data, workers=CORES, gpus_per_worker=0).wait()
            seconds.append((float(plain_s), time.perf_counter() - started))
    ours = pq.read_table(io.BytesIO(job.read_artifact("predictions.parquet")))["prediction"].to_pylist()
    assert ours == list(map(int, predictions))
    return map(statistics.median, zip(*seconds[1:], strict=True))


def main():
    met = True
    with tempfile.TemporaryDirectory() as folder, Service(folder, "--cpus", CORES) as service:
        races = {
            "SST-2, DistilBERT": (
                1.6,
                "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
                "text-classification",
                public_data("sst2/dev.tsv"),
            ),
            "1,000 JPEGs, ResNet-18": (
                1.3,
                "timm:resnet18.a1_in1k",
                "image-classification",
                jpegs(Path(folder, "images")),
            ),
        }
        for name, (target, *job) in races.items():
            plain_s, muster_s = race(service.client, *job)
            print(
                f"{name:24} plain {plain_s:5.1f} s, Muster {muster_s:5.1f} s: "
                f"{plain_s / muster_s:.2f} times; the target is {target}"
            )
            met &= plain_s / muster_s >= target
    return met


if __name__ == "__main__":
    sys.exit(not main())
