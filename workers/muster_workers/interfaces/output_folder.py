"""Copies a job's finished dataset to the user's `output`, and never over another dataset."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

from muster.wire.jobs import JobError
from muster.wire.uris import local_path
from muster_workers.base.failures import BadInput, PeerLost, as_job_error
from muster_workers.base.iterators import mapped
from muster_workers.base.messages import Artifacts
from muster_workers.interfaces.context import RankContext
from muster_workers.storage import Stored, open_storage

_CLAIM = ".muster-filling-"
_COPIED_AT_ONCE = 4
_TRUSTED_FOR_S = 1


class OutputFolder(ABC):
    """It holds a claim file while it is being filled, and its `marker` once it is whole."""

    marker: ClassVar[str]

    def __init__(self, uri: str, fingerprint: str, context: RankContext) -> None:
        context.inputs.check(uri)
        self.uri = uri
        self._root = str(local_path(uri) or uri).rstrip("/") or "/"
        self._storage = open_storage(self._root)
        self._fingerprint = fingerprint
        self._claim_file = _CLAIM + fingerprint
        self._context = context
        self._was_newest_at = -math.inf

    def check(self) -> None:
        """Check that the folder is free, and that all ranks see it. Every rank calls this before any work."""
        group, probe = self._context.group, f".muster-probe-{self._context.assignment.job_id}"
        if group.rank == 0:
            self._check_is_free()
            self._storage.put(probe, b"")
        group.broadcast(None)
        seen = group.gather(not local_path(self._root) or Path(self._root, probe).exists())
        if group.rank == 0:
            self._storage.delete(probe)
            if not all(seen):
                raise BadInput(f"The workers' nodes do not share {self._root}; give an `output` on S3 or a shared disk")

    def _check_is_free(self) -> None:
        if (path := local_path(self._root)) and path.exists() and not path.is_dir():
            raise BadInput(f"`output` must be a folder, but {path} is a file")
        self._check_entries(self._storage.children(""))

    def claim(self) -> JobError | None:
        """Claim the folder on rank 0, before `fill`, or return why it cannot be claimed.

        Of two jobs that claim it at once, at least one sees the other's claim.
        """
        had_claim = self._claim_file in self._storage.children("")
        self._check_is_newest()
        self._storage.put(self._claim_file, b"")
        try:
            names = [name for name in self._storage.children("") if had_claim or name != self._claim_file]
            self._check_entries(names)
        except BadInput as refusal:
            if not had_claim:
                self._storage.delete(self._claim_file)
            return as_job_error(refusal)
        self._make_room()
        self._storage.delete(self.marker)
        return None

    def fill(self, batches: Iterable[Artifacts]) -> None:
        """Copy rank 0's artifacts into the folder. Every rank calls this, and copies a share of each batch."""
        group, pending, marker, copied = self._context.group, iter(batches), None, 0
        while (batch := group.broadcast(next(pending, None))) is not None:
            marker, files = batch.get(self.marker, marker), [each for each in batch.items() if each[0] != self.marker]
            pulled = map(files.__getitem__, group.pull(len(files)))
            copied += sum(mapped(lambda file: self._copy(*file), pulled, _COPIED_AT_ONCE, _COPIED_AT_ONCE - 1))
        copied = sum(group.gather(copied))
        if group.rank == 0:
            assert marker
            self._copy(self.marker, marker)
            self._storage.delete(self._claim_file)
            print(f"Copied {copied / 1e6:,.1f} MB to {self.uri}")

    @abstractmethod
    def _check_holds_no_other(self, names: list[str]) -> None:
        """Raise a `_refusal` if a folder with these entries holds anything but this job's dataset."""

    def _make_room(self) -> None:  # noqa: B027 (most kinds overwrite every file of an earlier copy)
        """Delete the files of an earlier copy that this one lacks, while the marker still says which they are."""

    def _check_entries(self, names: list[str]) -> None:
        if any(name.startswith(_CLAIM) and name != self._claim_file for name in names):
            raise self._refusal("is being filled with another dataset, or holds a part of one")
        self._check_holds_no_other(names)

    def _refusal(self, what: str) -> BadInput:
        return BadInput(f"{self._root} {what}; choose another `output`, or empty that one")

    def _copy(self, name: str, stored: Stored) -> int:
        self._context.inputs.check(f"{self._root}/{name}")  # a link in the folder may lead elsewhere
        with self._storage.write(name) as upload:
            for chunk in self._context.storage.verified_stream(stored):
                upload.write(chunk)
                self._context.meter.beat()
            self._check_is_newest()
        return stored.size

    def _check_is_newest(self) -> None:
        """Raise if this attempt has lost its lease, so that it does not overwrite its successor's files."""
        if (now := time.monotonic()) > self._was_newest_at + _TRUSTED_FOR_S:
            if self._context.is_superseded():
                raise PeerLost("A later attempt has taken the job over")
            self._was_newest_at = now
