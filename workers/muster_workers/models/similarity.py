"""Compares the vectors of an embedder, in the way that it was trained for. More is more alike."""

import torch
from torch import Tensor

from muster_workers.models.capabilities import Similarity


def similarities(ours: Tensor, theirs: Tensor, kind: Similarity) -> Tensor:
    """Return a row for each of our vectors and a column for each of theirs. Any axes before those are a batch."""
    if kind in ("euclidean", "manhattan"):
        return -torch.cdist(ours, theirs, p=2 if kind == "euclidean" else 1)
    if kind == "cosine":
        ours, theirs = (torch.nn.functional.normalize(each, dim=-1) for each in (ours, theirs))
    return ours @ theirs.mT
