"""sentence-transformers' `encode` on a file's lines. At each line of input, it runs and prints its time."""

import sys
import time
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

name, texts, vectors = sys.argv[1:]
model, lines = SentenceTransformer(name, device="cpu"), Path(texts).read_text().splitlines()
for _ in sys.stdin:
    started = time.perf_counter()
    found = model.encode(lines)
    seconds = time.perf_counter() - started
    np.save(vectors, found)
    print(seconds, flush=True)
