"""`predict`: run a model over data without labels, and store what it gives."""

import re
from typing import Self

from pydantic import model_validator

from muster.wire.base import Result
from muster.wire.communication import Communication
from muster.wire.kinds.evaluate import Provenance
from muster.wire.specs import KindSpec
from muster.wire.task_params import TaskParams
from muster.wire.uris import OutputUri

SHARDS_FOLDER = "predictions"
SHARD_NAME = re.compile(rf"{SHARDS_FOLDER}/\d{{5,}}\.parquet")


class PredictParams(TaskParams):
    kind = "predict"

    output: OutputUri | None = None
    """A folder or S3 prefix that gets a copy of the predictions."""

    def uris(self) -> dict[str, str]:
        return super().uris() | ({"output": self.output} if self.output else {})

    @model_validator(mode="after")
    def _can_be_predicted(self) -> Self:
        if self.recorded_column:
            raise ValueError("a recorded: model has made its predictions already; score them with `evaluate`")
        if "index" in self.keep:
            raise ValueError("`keep` cannot name `index`, which the predictions use for each sample's position")
        return self


class PredictResult(Result):
    samples: int
    skipped: int
    truncated: int
    """Texts that were cut to the model's length."""
    missing_from_source: int
    """Rows that the download behind `data` failed to get."""
    dataset: str
    """Where the predictions are: the job's `output`, or else `job://ID`."""
    shards: int
    bytes: int
    fields: dict[str, str]
    """The Arrow type of each column of the predictions."""
    predictions_sha256: str
    """Of the shards' SHA-256s in a row, in hexadecimal."""
    samples_per_s: float
    columns: dict[str, str | list[str]] = {}
    """The data's columns that were read, by role, whether they were named or guessed."""
    communication: Communication | None = None
    provenance: Provenance
    warnings: list[str] = []


SPEC = KindSpec(
    name="predict",
    params=PredictParams,
    result=PredictResult,
    implementation="muster_workers.kinds.predict.kind:Predict",
    examples={},  # Each task brings its own.
)
