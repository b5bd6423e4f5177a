"""`predict` from submit to result beside `encode` alone and Ray Data, and its memory up to a million rows."""

import gzip
import json
import os
import re
import statistics
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measuring import PEERS, meets, peaks_of_ranks
from benchmarks.ray_data import ray_data
from tests.support.field_scores import EMBEDDER
from tests.support.jobs import running
from tests.support.needs import public_data
from tests.support.service import Service
from tests.support.tiny_heads import save_bert

CORES = len(os.sched_getaffinity(0))
SENTENCES, ROUNDS = 1500, 3
SIZES = (100_000, 1_000_000)


def write_sentences(file):
    with gzip.open(public_data("scifact/corpus.jsonl.gz"), "rt") as corpus:
        abstracts = (" ".join(json.loads(line)["text"].split()) for line in corpus)
        sentences = (each for text in abstracts for each in re.split(r"(?<=\.) ", text))
        file.write_text("".join(f"{each}\n" for each in islice(sentences, SENTENCES)))
    return file


def speed(client, folder):
    """The two take turns, after a round that warms both."""
    data, saved, ours, theirs = write_sentences(folder / "sentences.txt"), folder / "vectors.npy", [], []
    pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": DEVNULL, "text": True}
    with Popen([sys.executable, PEERS / "sentence_encoder.py", EMBEDDER, data, saved], **pipes) as peer:
        for _ in range(1 + ROUNDS):
            print(file=peer.stdin, flush=True)
            theirs.append(float(peer.stdout.readline()))
            started = time.perf_counter()
            job = client.predict(f"hf:{EMBEDDER}", "feature-extraction", data, workers=CORES, gpus_per_worker=0).wait()
            ours.append(time.perf_counter() - started)
    print(f"{SENTENCES:,} sentences: {np.round(ours, 1)} s, and {np.round(theirs, 1)} s with `encode`")
    vectors = np.stack(job.predictions()["embedding"].to_numpy())
    yield meets("`encode` over a warm job", statistics.median(theirs[1:]) / statistics.median(ours[1:]), least=1.2)
    yield meets("the largest difference of a value", abs(vectors - np.load(saved)).max(), most=1e-5)
    with ray_data("encode", EMBEDDER, data, CORES) as map_batches:
        seconds, found = zip(*(map_batches() for _ in range(ROUNDS)), strict=True)
    print(f"{np.round(seconds, 1)} s with Ray Data")
    assert abs(vectors - found[-1]).max() < 1e-5
    yield meets("Ray Data over a warm job", statistics.median(seconds) / statistics.median(ours[1:]), least=1)


def peaks(client, folder, rows):
    """Return each rank's peak resident memory in MB. The model has no layers, but gives vectors of 384 values."""
    texts = pa.table({"id": np.arange(rows), "text": [f"row {number}" for number in range(rows)]})
    pq.write_table(texts, data := folder / f"{rows}.parquet")
    job = running(client.predict(f"hf:{folder}/model", "feature-extraction", data, keep=["id"], workers=2))
    started, found, result = time.perf_counter(), peaks_of_ranks(job), job.result
    assert result.samples == rows
    print(
        f"{rows:9,} rows: {time.perf_counter() - started:.0f} s, {result.bytes / 1e6:,.0f} MB "
        f"in {result.shards} shards, peaks of {found[0]:.0f} and {found[1]:.0f} MB"
    )
    return np.array(found)


def main(part):
    verdicts = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if part != "memory":
            with Service(folder / "speed", "--cpus", CORES) as service:
                verdicts += speed(service.client, folder)
        if part != "speed":
            save_bert(folder / "model", hidden_size=384, num_hidden_layers=0)
            with Service(folder / "memory", "--cpus", 2) as service:
                small, large = (peaks(service.client, folder, rows) for rows in SIZES)
            verdicts.append(meets("the most that a rank grows, in MB", (large - small).max(), most=100))
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main("".join(sys.argv[1:])))
