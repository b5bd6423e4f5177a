"""All that a kind sees of the rank it runs on. Nothing here needs Ray."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from muster_workers.assignment import Artifacts, Assignment
from muster_workers.collectives.group import Group
from muster_workers.data.inputs import Inputs
from muster_workers.meter import Meter
from muster_workers.models.cache import ModelCache
from muster_workers.storage import Storage, Upload, layout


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
    artifacts: Artifacts = field(default_factory=dict)
    """Those written here. Rank 0's are published when the job ends."""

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

    def take_artifacts(self) -> Artifacts:
        taken, self.artifacts = self.artifacts, {}
        return taken
