"""All that a kind sees of the rank it runs on. Nothing here needs Ray."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from muster_workers.base.launching import Launcher
from muster_workers.base.messages import Artifacts, Assignment
from muster_workers.base.meter import Meter
from muster_workers.base.termination import Termination
from muster_workers.data.inputs import Inputs
from muster_workers.data.node_cache import NodeCache
from muster_workers.distributed.group import Group
from muster_workers.models.cache import ModelCache
from muster_workers.storage import Storage, Stored, Upload, artifact_lists, layout
from muster_workers.storage.base import CHUNK_BYTES


@dataclass
class RankContext:
    assignment: Assignment
    group: Group
    devices: list[torch.device]
    """The rank's own. The first is the group's."""
    storage: Storage
    inputs: Inputs
    meter: Meter
    models: ModelCache
    node_cache: NodeCache
    launcher: Launcher
    python: str
    """The path of a Python on this node that has the job's pip requirements."""
    termination: Termination
    artifacts: Artifacts = field(default_factory=dict)
    """Those written here. Rank 0's are published when the job ends."""
    artifact_lists: list[Stored] = field(default_factory=list)
    """The lists of those that `add_artifacts` has moved to the store. They are published too."""

    def artifact_key(self, name: str) -> str:
        return layout.artifact_key(self.assignment.job_id, self.assignment.attempt, name)

    @contextmanager
    def write_artifact(self, name: str) -> Iterator[Upload]:
        with self.storage.write(self.artifact_key(name)) as upload:
            yield upload
        self.artifacts[name] = upload.stored

    def save_artifact(self, name: str, data: bytes) -> None:
        with self.write_artifact(name) as upload:
            upload.write(data)

    def save_file(self, name: str, path: Path) -> None:
        with path.open("rb") as file, self.write_artifact(name) as upload:
            while chunk := file.read(CHUNK_BYTES):
                upload.write(chunk)
                self.meter.beat()

    def add_artifacts(self, added: Artifacts) -> None:
        """Add artifacts that are stored already. However many come, only one list of them stays in memory."""
        for name, stored in added.items():
            self.artifacts[name] = stored
            if len(self.artifacts) >= artifact_lists.ARTIFACTS_IN_A_LIST:
                key = self.artifact_key(f".artifacts/{len(self.artifact_lists)}.json")
                self.artifact_lists.append(artifact_lists.write_list(self.storage, key, self.take_artifacts()))
                self.meter.beat()

    def artifact_batches(self) -> Iterator[Artifacts]:
        """Yield all of this rank's artifacts."""
        yield from (artifact_lists.read_list(self.storage, stored) for stored in self.artifact_lists)
        yield self.artifacts

    def copy_artifact(self, name: str, stored: Stored) -> Stored:
        """Copy an earlier job's object into this job. Raises `Missing`."""
        if layout.job_of(stored.key) == self.assignment.job_id:
            return stored
        self.storage.copy(stored.key, key := self.artifact_key(name))
        self.meter.beat()
        return stored.model_copy(update={"key": key})

    def supersede(self) -> None:
        """Show earlier attempts, should one still run, that this one has begun."""
        if self.assignment.attempt > 1 and self.group.rank == 0:
            self.storage.put(self.artifact_key(".begun"), b"")

    def is_superseded(self) -> bool:
        """Return whether a later attempt has begun. Writes outside the database's fence must ask this."""
        begun = self.storage.children(layout.attempts_folder(self.assignment.job_id))
        return any(int(attempt) > self.assignment.attempt for attempt in begun)

    def take_artifacts(self) -> Artifacts:
        taken, self.artifacts = self.artifacts, {}
        return taken
