"""Ray Data's `map_batches` on a running cluster. For each line of input it runs, and prints its seconds."""

import sys
import time
from pathlib import Path

import numpy as np
import ray

task, name, texts, outputs, workers = sys.argv[1:]


class Classifier:
    def __init__(self):
        import transformers

        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()

    def __call__(self, batch):
        import torch

        with torch.inference_mode():
            logits = self._model(**self._tokenizer(list(batch["text"]), padding=True, return_tensors="pt")).logits
        return {"row": batch["row"], "output": logits.argmax(1).numpy()}


class Encoder:
    def __init__(self):
        from sentence_transformers import SentenceTransformer

        self._model = SentenceTransformer(name, device="cpu")

    def __call__(self, batch):
        return {"row": batch["row"], "output": self._model.encode(list(batch["text"]))}


# `encode` sorts each batch by length before it cuts it into 32s, so a larger one pads less.
model, batch_size = {"classify": (Classifier, 32), "encode": (Encoder, 128)}[task]
ray.init(log_to_driver=False)
ray.data.DataContext.get_current().enable_progress_bars = False
rows = [{"row": number, "text": text} for number, text in enumerate(Path(texts).read_text().splitlines())]
for _ in sys.stdin:
    started, pool = time.perf_counter(), ray.data.ActorPoolStrategy(size=int(workers))
    blocks = ray.data.from_items(rows, override_num_blocks=len(rows) // batch_size)
    found = blocks.map_batches(model, batch_size=batch_size, compute=pool, num_cpus=1).take_all()
    seconds = time.perf_counter() - started
    np.save(outputs, [each["output"] for each in sorted(found, key=lambda each: each["row"])])
    print("seconds", seconds, flush=True)
