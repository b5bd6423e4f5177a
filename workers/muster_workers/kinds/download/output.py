"""The `output` of a download. It may hold an earlier copy of the same dataset, unless that has more samples."""

import re
from collections.abc import Sequence

from muster_workers.data import shards
from muster_workers.data.formats.downloaded import read_columns, read_index, shard_entries
from muster_workers.data.parquet import open_parquet
from muster_workers.data.schemes.remote import open_stored
from muster_workers.interfaces.output_folder import OutputFolder
from muster_workers.kinds.download.outcomes import DUPLICATE_CONTENT
from muster_workers.storage import Stored

_DATASET_NAME = re.compile(rf"\d{{5,}}(\.tar|\.parquet|_stats\.json)|{shards.FILES}|dataset(-\d{{5,}})?\.json")


class Output(OutputFolder):
    marker = shards.INDEX
    _surplus: Sequence[str] = ()
    """The earlier copy's plain files that this job has found to be duplicates."""

    def _make_room(self) -> None:
        for name in self._surplus:
            self._context.inputs.check(f"{self._root}/{name}")
            self._storage.delete(name)
            self._context.meter.beat()

    def _check_holds_no_other(self, names: list[str]) -> None:
        context = self._context
        if not (earlier := read_index(context.inputs, self._root) if shards.INDEX in names else None):
            if self._claim_file not in names and (taken := next(filter(_DATASET_NAME.fullmatch, names), None)):
                raise self._refusal(f"holds {taken}, which is not from this download")
        elif earlier.fingerprint != self._fingerprint:
            raise self._refusal("holds a dataset from another manifest, or with other params")
        elif shards.INDEX in context.artifacts:  # It exists once the download is done.
            self._check_loses_nothing(earlier)

    def _check_loses_nothing(self, earlier: shards.DatasetIndex) -> None:
        entries = shard_entries(self._context.inputs, self._root, earlier)
        tables = {entry.files[-1].name: entry.files[-1].sha256 for entry in entries}
        own = (each for batch in self._context.artifact_batches() for each in batch.items() if each[0] in tables)
        dropped = [file for name, table in own if table.sha256 != tables[name] for file in self._dropped(name, table)]
        self._surplus = [file for file in dropped if file.startswith(f"{shards.FILES}/")]

    def _dropped(self, name: str, table: Stored) -> list[str]:
        """Return the files of the earlier copy's shard that another row now has. Refuse if it would lose any other."""
        context, columns = self._context, ["key", "status", "error_class", "sha256", "payload_name"]
        ours = open_parquet(open_stored(context.storage, table), name).read(columns, use_threads=False)
        theirs = read_columns(context.inputs, f"{self._root}/{name}", columns)
        context.meter.beat()
        dropped = []
        for old, new in zip(theirs.to_pylist(), ours.to_pylist(), strict=True):
            if old["status"] == shards.SUCCESS != new["status"]:
                if (new["error_class"], new["sha256"]) != (DUPLICATE_CONTENT, old["sha256"]):
                    raise self._refusal(f"holds this dataset with sample {old['key']}, which this job did not get")
                dropped.append(old["payload_name"])
        return dropped
