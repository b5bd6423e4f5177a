"""`evaluate`: score a model on labelled data."""

from typing import ClassVar, Literal

from pydantic import Field

from muster.wire.base import Line, Request, Result
from muster.wire.models import ModelParams
from muster.wire.uris import Uri

Task = Literal["image-classification", "text-classification"]


class Columns(Request):
    input: Line | None = None
    label: Line | None = None


class EvaluateParams(ModelParams):
    wants_gpu: ClassVar[bool] = True

    task: Task
    data: Uri
    """A download job (`job://ID`), or a CSV or TSV file."""
    columns: Columns = Columns()
    """Each is guessed where only one reading is possible."""
    batch_size: int = Field(32, ge=1, le=65_536)
    limit: int | None = Field(None, ge=1, le=2**53)
    """Score only the first so many samples."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    max_skipped: int = Field(0, ge=0)
    """How many unreadable samples may be left out before the job fails."""

    def uris(self) -> dict[str, str]:
        return super().uris() | {"data": self.data}


class EvaluateResult(Result):
    samples: int
    skipped: int
    truncated: int
    """Texts that were cut to the model's length."""
    missing_from_source: int
    """Rows that the download behind `data` failed to get."""
    metrics: dict[str, float | None]
    """A metric is null where the data leaves it undefined, as ROC AUC is with a single class."""
    predictions_sha256: str
    samples_per_s: float
    revision: str | None = None
    warnings: list[str] = []
