"""An evaluation, from submit to result, beside the loop alone of a plain script, a whole torchrun run and Ray Data."""

import csv
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.measuring import PEERS, meets, torchrun
from benchmarks.ray_data import ray_data
from tests.support.needs import public_data
from tests.support.service import Service

SST2 = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "timm:resnet18.a1_in1k"
CORES = len(os.sched_getaffinity(0))
ROUNDS = 3


def jpegs(folder):
    """Write 1,000 crops of scikit-learn's two photographs, at ImageNet's usual 500 x 375."""
    rng, photos = np.random.default_rng(0), load_sample_images().images
    for number in range(1000):
        top, left = rng.integers(50), rng.integers(140)
        (folder / str(number // 100)).mkdir(parents=True, exist_ok=True)
        crop = Image.fromarray(photos[number % 2][top : top + 375, left : left + 500])
        crop.save(folder / f"{number // 100}/{number:04}.jpg", quality=90)
    return folder


def compare(client, model, task, data, loops):
    """Return each tool's seconds. The tools take turns after a warm-up round, and must predict the same."""
    seconds, pipes = defaultdict(list), {"stdin": PIPE, "stdout": PIPE, "stderr": DEVNULL, "text": True}
    with Popen([sys.executable, PEERS / "plain_evaluation.py", model, data], **pipes) as peer:
        for number in range(1 + ROUNDS):
            started = time.perf_counter()
            job = client.evaluate(model, task, data, workers=CORES, gpus_per_worker=0).wait()
            seconds["warm" if number else "first"].append(time.perf_counter() - started)
            for loop in loops if number else loops[-1:]:
                print(loop, file=peer.stdin, flush=True)
                loop_s, *predictions = peer.stdout.readline().split()
                assert job.predictions()["prediction"].to_pylist() == list(map(int, predictions))
                seconds[loop] += [float(loop_s)] if number else []
    return seconds, predictions


def on_texts(client, folder):
    table, repo = public_data("sst2/dev.tsv"), SST2.removeprefix("hf:")
    seconds, predictions = compare(client, SST2, "text-classification", table, ["plain", "sorted"])
    with table.open() as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        (texts := folder / "texts.txt").write_text("".join(f"{row['text_a']}\n" for row in rows))
    with ray_data("classify", repo, texts, CORES) as map_batches:
        for _ in range(ROUNDS):
            started = time.perf_counter()
            assert torchrun("evaluation_torchrun.py", repo, table, ranks=CORES).splitlines()[-1].split() == predictions
            seconds["torchrun"].append(time.perf_counter() - started)
            ray_s, found = map_batches()
            seconds["Ray Data"].append(ray_s)
            assert list(map(str, found)) == predictions
    return seconds


def medians(title, seconds):
    print(title, {name: [round(each, 1) for each in runs] for name, runs in seconds.items()}, flush=True)
    return {name: statistics.median(runs) for name, runs in seconds.items()}


def main(part):
    verdicts = []
    with tempfile.TemporaryDirectory() as folder, Service(folder, "--cpus", CORES) as service:
        if part != "images":
            texts = medians("SST-2", on_texts(service.client, Path(folder)))
            targets = {"plain": 1.8, "sorted": 1, "torchrun": 2.5, "Ray Data": 1}
            verdicts += [
                meets(f"SST-2: {peer} over a warm job", texts[peer] / texts["warm"], least=least)
                for peer, least in targets.items()
            ]
            verdicts.append(meets("SST-2: torchrun over a cold job", texts["torchrun"] / texts["first"], least=1))
        if part != "texts":
            data = jpegs(Path(folder, "images"))
            images = medians("JPEGs", compare(service.client, RESNET, "image-classification", data, ["plain"])[0])
            verdicts.append(meets("JPEGs: plain over a warm job", images["plain"] / images["warm"], least=1.3))
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main("".join(sys.argv[1:])))
