"""Keeps each query's best documents so far.

A candidate is one 64-bit key: its score, and then its document's number. So no two are equal, and the best of them
all are the same in whatever order they come.
"""

import numpy as np
import torch
from torch import Tensor

DEPTH = 100
NONE = -(2**63)
"""The key of a document that may not be retrieved."""

_LAST_NUMBER = 2**32 - 1


def keys_of(scores: Tensor, numbers: Tensor) -> Tensor:
    """Return the keys for float32 scores with a column for each document. Among equal scores the first one wins."""
    bits = (scores + 0.0).view(torch.int32).long()  # Adding 0 turns -0 into 0.
    return torch.where(bits < 0, bits ^ (2**31 - 1), bits) * 2**32 + (_LAST_NUMBER - numbers)


def best_of(*keys: Tensor) -> Tensor:
    """Return the best keys of each row, in order."""
    joined = torch.cat(keys, dim=1)
    return joined.topk(min(DEPTH, joined.size(1)), dim=1).values


def unpacked(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores and the documents' numbers."""
    bits = (keys >> 32).astype(np.int32)
    return np.where(bits < 0, bits ^ (2**31 - 1), bits).view(np.float32), _LAST_NUMBER - (keys & _LAST_NUMBER)
