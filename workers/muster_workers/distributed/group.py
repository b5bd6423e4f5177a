"""The process group in which a job's ranks run."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from muster_workers.base.failures import DeviceFailed, PeerLost, blame
from muster_workers.base.meter import Meter
from muster_workers.distributed.collectives import broadcast, gather
from muster_workers.distributed.key_value_store import KeyValueStore
from muster_workers.distributed.rendezvous import TIMEOUT
from muster_workers.distributed.subgroups import cpu_group
from muster_workers.distributed.world import form_group

T = TypeVar("T")


class Group:
    """torch's default process group for one job. A collective that loses a peer raises `PeerLost`."""

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, meter: Meter) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self.key_values = KeyValueStore(store, size)
        self._rounds = 0
        self._meter = meter
        self._excepthook = sys.excepthook
        if device.type != "cpu":  # This is the device's first use, so a failure here is no peer's fault.
            with blame(DeviceFailed, f"Cannot use {device} on the rank's node; check its driver"):
                torch.accelerator.set_device_index(device)
        with self.collective():
            form_group(device, store=store, rank=rank, world_size=size, timeout=TIMEOUT)

    def close(self) -> None:
        dist.destroy_process_group()
        sys.excepthook = self._excepthook  # torch wraps the hook once more for each group.

    def broadcast(self, value: T | None) -> T:
        """Return rank 0's value on every rank."""
        with self.collective():
            return broadcast(value)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value in rank order on rank 0, and an empty list on the other ranks."""
        with self.collective():
            return gather(value, to=0)

    def merge(self, mine: dict[int, T]) -> dict[int, T]:
        """Return all ranks' entries, sorted by key, on rank 0, and an empty dict on the other ranks."""
        is_rank_0 = self.rank == 0
        # Rank 0 does not send its own entries, since that would copy them several times.
        gathered = self.gather({} if is_rank_0 else mine)
        merged = {key: value for entries in (mine, *gathered) for key, value in entries.items()} if is_rank_0 else {}
        return {key: merged[key] for key in sorted(merged)}

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value in rank order, on every rank."""
        with self.collective():
            return gather(value)

    def all_to_all(self, parts: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Send each rank its part, and return the part that each has sent here. All have one axis and one dtype."""
        sizes, coming = torch.tensor([part.nbytes for part in parts]), torch.empty(self.size, dtype=torch.int64)
        sent = torch.from_numpy(np.concatenate([part.view(np.uint8) for part in parts]))
        with self.collective():
            dist.all_to_all_single(coming, sizes, group=cpu_group(None))
            received = torch.empty(int(coming.sum()), dtype=torch.uint8)
            dist.all_to_all_single(received, sent, coming.tolist(), sizes.tolist(), group=cpu_group(None))
        return [part.numpy().view(parts[0].dtype) for part in received.split(coming.tolist())]

    def pull(self, count: int) -> Iterator[int]:
        """Yield this rank's share of the numbers below `count`.

        Each goes to the first rank that asks, and all must call this.
        """
        self._rounds += 1
        return self._pulled(f"pulled/{self._rounds}", count)

    def _pulled(self, counter: str, count: int) -> Iterator[int]:
        number = self.rank
        while number < count:
            yield number
            with self._meter.waiting_for_peers():
                number = self.size + self.key_values.add(counter, 1) - 1

    @contextmanager
    def collective(self) -> Iterator[None]:
        """Count the block's time as waiting for peers, and raise `PeerLost` if it fails."""
        with self._meter.waiting_for_peers(), blame(PeerLost, "Lost contact with another rank"):
            yield
