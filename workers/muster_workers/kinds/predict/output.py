"""The `output` of predictions. It may hold an earlier copy from the same model, data and params."""

from collections.abc import Iterable

from muster.wire.kinds.predict import SHARDS_FOLDER
from muster_workers.base.messages import Artifacts
from muster_workers.interfaces.output_folder import OutputFolder


class Output(OutputFolder):
    marker = "_SUCCESS"
    """As Spark names it. Readers of Parquet folders pass over it."""

    def fill(self, batches: Iterable[Artifacts]) -> None:
        if self._context.group.rank == 0:
            self._context.save_artifact(self.marker, self._fingerprint.encode())
            batches = [*batches, {self.marker: self._context.artifacts.pop(self.marker)}]
        super().fill(batches)

    def _check_holds_no_other(self, names: list[str]) -> None:
        if self.marker in names:
            self._context.inputs.check(f"{self._root}/{self.marker}")
            if self._storage.get(self.marker) != self._fingerprint.encode():
                raise self._refusal("holds a dataset from another model, other data or other params")
        elif SHARDS_FOLDER in names and self._claim_file not in names and self._storage.children(SHARDS_FOLDER):
            raise self._refusal(f"holds {SHARDS_FOLDER}/, which is not from this job")
