"""The hashes by which URLs and files are compared. At 128 bits, a trillion of them share none by chance."""

import hashlib
from collections.abc import Iterable

import numpy as np

from muster_workers.distributed.group_by import HASH, Hashes, Values

_SPREAD = np.uint64(0x9E37_79B9_7F4A_7C15)


def hash_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[: HASH.itemsize]


def from_bytes(joined: bytes) -> Hashes:
    return np.frombuffer(joined, HASH)


def from_sha256(texts: Iterable[str]) -> Hashes:
    return from_bytes(bytes.fromhex("".join(text[: 2 * HASH.itemsize] for text in texts)))


def from_numbers(numbers: Values) -> Hashes:
    """Return a distinct hash for each number, by Fibonacci hashing."""
    hashes = np.empty(len(numbers), HASH)
    hashes["high"], hashes["low"] = numbers.astype(np.uint64) * _SPREAD, numbers
    return hashes
