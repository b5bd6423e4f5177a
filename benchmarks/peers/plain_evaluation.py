"""A plain evaluation loop, with batches of 32 on all cores. For each line of input it runs and prints its seconds.

After the line `sorted`, it takes the texts in the order of their lengths in tokens.
"""

import csv
import sys
import time
from pathlib import Path

import torch


def texts(repo, table):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(repo).eval()
    with Path(table).open() as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))

    def loop(is_sorted):
        texts, order = [row["text_a"] for row in rows], torch.arange(len(rows))
        if is_sorted:
            order = torch.tensor(list(map(len, tokenizer(texts)["input_ids"]))).argsort(stable=True)
        predictions = torch.empty_like(order)
        for numbers in order.split(32):
            batch = tokenizer([texts[number] for number in numbers], padding=True, return_tensors="pt")
            predictions[numbers] = model(**batch).logits.argmax(1)
        return predictions

    return loop


def images(name, folder):
    import timm
    import torchvision

    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    loader = torch.utils.data.DataLoader(torchvision.datasets.ImageFolder(folder, transform), batch_size=32)
    return lambda _: torch.cat([model(batch).argmax(1) for batch, _ in loader])


if __name__ == "__main__":
    source, _, name = sys.argv[1].partition(":")
    loop = (texts if source == "hf" else images)(name, sys.argv[2])
    for line in sys.stdin:
        started = time.perf_counter()
        with torch.inference_mode():
            predictions = loop(line.strip() == "sorted")
        print(time.perf_counter() - started, *predictions.tolist(), flush=True)
