"""What is kept of each sample's logits, and the metrics over all samples."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

SCHEMA = pa.schema(
    {
        "index": pa.int64(),
        "sample": pa.string(),
        "label": pa.int64(),
        "prediction": pa.int64(),
        "score": pa.float64(),
        "loss": pa.float64(),
        "label_rank": pa.int64(),
        "margin": pa.float64(),
    }
)


def score_batch(indices: Sequence[int], names: Sequence[str], labels: Sequence[int], logits: torch.Tensor) -> pa.Table:
    """`logits` are float64, on the CPU. Among equal logits the lower class wins, as with argmax."""
    truth = torch.tensor(labels)[:, None]
    log_probabilities = logits.log_softmax(dim=1)
    order = logits.argsort(dim=1, descending=True, stable=True)
    columns = {
        "prediction": order[:, 0],
        "score": log_probabilities.gather(1, order[:, :1])[:, 0].exp(),
        "loss": -log_probabilities.gather(1, truth)[:, 0],
        "label_rank": (order == truth).int().argmax(dim=1),
        # Ranks samples as the probability of class 1 does, but never rounds to a tie at 1.0.
        "margin": logits[:, 1] - logits[:, 0],
    }
    given = {"index": indices, "sample": names, "label": labels}
    return pa.table(given | {name: column.numpy() for name, column in columns.items()}, schema=SCHEMA)


def metrics(scores: pa.Table, class_count: int) -> dict[str, float | None]:
    from sklearn.metrics import f1_score, roc_auc_score  # slow to import, and only rank 0 needs it

    labels, label_ranks = scores["label"].to_numpy(), scores["label_rank"].to_numpy()
    found: dict[str, float | None] = {
        "accuracy": float(np.mean(label_ranks == 0)),
        "top5_accuracy": float(np.mean(label_ranks < 5)),
        "macro_f1": float(f1_score(labels, scores["prediction"].to_numpy(), average="macro")),
        "log_loss": math.fsum(scores["loss"].to_numpy()) / len(labels),
    }
    if class_count == 2:
        both_occur = labels.min() != labels.max()
        found["roc_auc"] = float(roc_auc_score(labels, scores["margin"].to_numpy())) if both_occur else None
    return found


def predictions(scores: pa.Table, classes: Sequence[str] | None) -> pa.Table:
    table = scores.select(["index", "label", "prediction", "score", "sample"])
    if classes:
        for column in ("label", "prediction"):
            table = table.append_column(f"{column}_name", pa.array(classes).take(scores[column]))
    return table


def predictions_sha256(scores: pa.Table) -> str:
    """Of four columns, one after the other, as little-endian 64-bit values."""
    digest = hashlib.sha256()
    for name, dtype in (("index", "<i8"), ("label", "<i8"), ("prediction", "<i8"), ("score", "<f8")):
        digest.update(scores[name].to_numpy().astype(dtype).tobytes())
    return digest.hexdigest()


def are_probabilities(logits: torch.Tensor) -> bool:
    return bool((logits >= 0).all() and ((logits.sum(dim=1) - 1).abs() < 0.01).all())
