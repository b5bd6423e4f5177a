"""Runs one attempt at a job on one rank."""

from contextlib import ExitStack

import torch
import torch.distributed as dist

from muster.wire.kinds import KINDS
from muster_workers import collectives
from muster_workers.assignment import Assignment, Outcome
from muster_workers.context import RankContext
from muster_workers.data.inputs import Inputs
from muster_workers.kinds import load_kind
from muster_workers.meter import Meter
from muster_workers.models.cache import ModelCache
from muster_workers.storage import open_storage


class Runner:
    """Lives as long as the rank's process, and runs one job after another."""

    def __init__(self, rank: int, size: int, device: str, *, threads: int, cache_bytes: int) -> None:
        self._rank = rank
        self._size = size
        self._device = torch.device(device)
        self._threads = threads
        self._models = ModelCache(cache_bytes)
        self._store: dist.TCPStore | None = None
        self._group: collectives.Group | None = None
        # By default cuDNN rounds float32 to 10 bits of mantissa, and results drift from the CPU's.
        torch.backends.cudnn.allow_tf32 = False

    def prepare(self, kind: str, address: str) -> int | None:
        """Import the kind. Rank 0 also opens the store where the group will meet, and gives its port."""
        self.close()
        load_kind(kind)
        if self._rank != 0:
            return None
        self._store = collectives.host_store(address)
        return self._store.port

    def run(self, assignment: Assignment, address: str, port: int, meter: Meter) -> Outcome:
        """Every rank calls this after `prepare`, with rank 0's address and port. Rank 0's outcome counts."""
        torch.set_num_threads(self._threads)
        store = self._store or collectives.join_store(address, port)
        group = self._group = collectives.Group(store, self._rank, self._size, self._device, meter)
        with ExitStack() as cleanup:
            inputs = Inputs(assignment, meter, cleanup)
            context = RankContext(assignment, group, open_storage(assignment.store), inputs, meter, self._models)
            params = KINDS[assignment.kind].params.model_validate(assignment.params)
            findings = load_kind(assignment.kind)(params, context).run()
        if findings is None:
            return Outcome()
        return Outcome(findings.result.model_dump(mode="json"), context.artifacts, findings.error)

    def close(self) -> None:
        """Leave the last job's group. Not done by `run`: peers would take the closed connection for a fault."""
        if self._group:
            self._group.close()
        self._group = self._store = None
