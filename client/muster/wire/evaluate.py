"""`evaluate`: score a model on data."""

from operator import attrgetter
from typing import Annotated, Literal, Self

from pydantic import Field, StrictInt, model_validator

from muster.wire.base import Line, Reply, Request, Result
from muster.wire.communication import Communication, ProfileParams
from muster.wire.models import Function, ModelParams
from muster.wire.uris import Uri

Task = Literal["image-classification", "text-classification", "language-modeling", "multiple-choice", "custom"]

Interval = tuple[float, float]

_TASKS_OF = {
    "columns.input_pair": {"text-classification"},
    "columns.choices": {"multiple-choice"},
    "columns.input": {"image-classification", "text-classification", "language-modeling", "multiple-choice"},
    "columns.label": {"image-classification", "text-classification", "multiple-choice"},
    "label_map": {"image-classification", "text-classification", "multiple-choice"},
    "window": {"language-modeling", "multiple-choice"},
    "stride": {"language-modeling"},
    "entrypoint": {"custom"},
    "metrics_entrypoint": {"custom"},
}


class Columns(Request):
    input: Line | None = None
    input_pair: Line | None = None
    """The second text of a pair."""
    choices: Line | Annotated[list[Line], Field(min_length=2, max_length=256)] | None = None
    """A column of lists, or a column for each choice."""
    label: Line | None = None


class EvaluateParams(ModelParams, ProfileParams):
    task: Task
    data: Uri
    """A table, WebDataset shards, class folders, plain text or a download job; or a folder or brace pattern of them."""
    columns: Columns = Columns()
    """Each is guessed where only one reading is possible."""
    label_map: dict[str, StrictInt | str] = Field({}, max_length=100_000)
    """From the data's labels to the model's class names or indices."""
    batch_size: int = Field(32, ge=1, le=65_536)
    limit: int | None = Field(None, ge=1, le=2**53)
    """Score only the first so many samples."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    max_skipped: int = Field(0, ge=0)
    """How many unreadable samples may be left out before the job fails."""
    window: int | None = Field(None, ge=2, le=2**24)
    """The most tokens that a language model sees at once."""
    stride: int | None = Field(None, ge=1, le=2**24)
    """The tokens that each window after a document's first one scores. By default, a whole window."""
    entrypoint: Function | None = None
    """`function(model, batch)`, which gives a dict of per-sample values."""
    metrics_entrypoint: Function | None = None
    """`function(values)`, which gets those of all samples and gives a dict of metrics."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Of the intervals, and of whatever a custom task draws."""
    resamples: int | None = Field(None, ge=0, le=100_000)
    """For the intervals: 1,000 by default, and 200 for the metrics of `metrics_entrypoint`."""

    def uris(self) -> dict[str, str]:
        return super().uris() | {"data": self.data}

    def wants_gpu(self) -> bool:
        return True

    def has_own_code(self) -> bool:
        return super().has_own_code() or self.task == "custom"

    def feeds_gpu_from_cpus(self) -> bool:
        return self.task == "image-classification"

    def advice_on_memory(self) -> str:
        if self.batch_size == 1:
            return "try `dtype` bfloat16, a larger worker, or for a language model a smaller `window`"
        return f"try `batch_size` {self.batch_size // 2}"

    @model_validator(mode="after")
    def _fits_its_task(self) -> Self:
        for name, tasks in _TASKS_OF.items():
            if attrgetter(name)(self) and self.task not in tasks:
                raise ValueError(f"`{name}` is not for {self.task}, but for {' or '.join(sorted(tasks))}")
        if self.task == "custom" and not self.entrypoint:
            raise ValueError("a custom task needs `entrypoint`, as in my_task:score")
        return self


class ClassFigures(Reply):
    label: int
    name: str | None
    samples: int
    predicted: int
    precision: float | None
    recall: float | None
    f1: float


class Perplexity(Reply):
    """What a language model's metrics are measured over."""

    unit: str
    """What one document is: a `row`, a `line`, a `file`, or a shard's `sample`."""
    window: int
    stride: int
    start_token: str
    documents: int
    tokens: int
    words: int
    bytes: int


class Provenance(Reply):
    model: str
    revision: str | None
    weights_sha256: str | None
    code_sha256: str | None
    data_sha256: str
    dtype: str
    batch_size: int
    device: str
    versions: dict[str, str]


class EvaluateResult(Result):
    samples: int
    skipped: int
    truncated: int
    """Texts that were cut to the model's length."""
    missing_from_source: int
    """Rows that the download behind `data` failed to get."""
    metrics: dict[str, int | float | None]
    """A metric is null where the data leaves it undefined, as ROC AUC is with a single class."""
    intervals: dict[str, Interval | None]
    """Of 95%, by metric."""
    predictions_sha256: str
    samples_per_s: float
    per_class: list[ClassFigures] | None = None
    confusion_matrix: list[list[int]] | None = None
    """A row for each label. It and `per_class` are here for up to 20 classes, and always among the artifacts."""
    language_modeling: Perplexity | None = None
    communication: Communication | None = None
    provenance: Provenance
    warnings: list[str] = []


class Difference(Reply):
    a: float | None
    b: float | None
    difference: float | None
    """`b` less `a`."""
    interval: Interval | None


class Flip(Reply):
    """A sample that only one of two evaluations gets right."""

    index: int
    sample: str
    right_in: Literal["a", "b"]
    label: str | None
    a: str
    b: str


class Comparison(Reply):
    a: str
    b: str
    samples: int
    """Those that both scored."""
    metrics: dict[str, Difference]
    right_only_in_a: int
    right_only_in_b: int
    flipped: list[Flip]
    """The first of them, in the data's order."""
    warnings: list[str] = []
