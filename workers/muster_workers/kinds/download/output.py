"""The `output` of a download. It may hold an earlier copy of the same dataset, unless that has more samples."""

import re
from typing import IO

from muster_workers.data import shards
from muster_workers.data.formats.downloaded import read_index
from muster_workers.data.parquet import open_parquet
from muster_workers.data.schemes.remote import open_stored
from muster_workers.interfaces.output_folder import OutputFolder

_DATASET_NAME = re.compile(rf"\d{{5,}}(\.tar|\.parquet|_stats\.json)|{shards.FILES}|{shards.INDEX}")


class Output(OutputFolder):
    marker = shards.INDEX

    def _check_holds_no_other(self, names: list[str]) -> None:
        context = self._context
        if not (earlier := read_index(context.inputs, self._root) if shards.INDEX in names else None):
            if self._claim_file not in names and (taken := next(filter(_DATASET_NAME.fullmatch, names), None)):
                raise self._refusal(f"holds {taken}, which is not from this download")
        elif earlier.fingerprint != self._fingerprint:
            raise self._refusal("holds a dataset from another manifest, or with other params")
        elif own := context.artifacts.get(shards.INDEX):  # It exists once the download is done.
            self._check_loses_nothing(earlier, shards.DatasetIndex.model_validate_json(context.storage.get(own.key)))

    def _check_loses_nothing(self, earlier: shards.DatasetIndex, index: shards.DatasetIndex) -> None:
        context = self._context
        for old, new in zip(earlier.shards, index.shards, strict=False):
            if new.succeeded < new.rows and old.files != new.files:
                ours = open_stored(context.storage, context.artifacts[name := f"{new.name}.parquet"])
                with context.inputs.open(f"{self._root}/{name}") as theirs:
                    if lost := sorted(_stored_keys(theirs, name) - _stored_keys(ours, name)):
                        raise self._refusal(f"holds this dataset with sample {lost[0]}, which this job did not get")


def _stored_keys(table: IO[bytes], name: str) -> set[str]:
    rows = open_parquet(table, name).read(["key", "status"], use_threads=False).to_pylist()
    return {row["key"] for row in rows if row["status"] == shards.SUCCESS}
