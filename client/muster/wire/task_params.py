"""The params of the kinds that take a model through a task: `evaluate` and `predict`."""

import math
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    StrictInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from muster.wire.base import ColumnNames, Encoding, Line, Request, added_field, suggestion, text_or_other
from muster.wire.communication import ProfileParams
from muster.wire.models import Function, TaskModelParams, backend_of, uri_in_model
from muster.wire.nested import NestedParam, nested_params
from muster.wire.prompts import Generation, Prompt
from muster.wire.specs import Capability, Role, TaskSpec
from muster.wire.tasks import BUILT_IN_TASKS, find_task, installed_tasks
from muster.wire.uris import DataUri

MOST_CLASSES = 100_000

TASK_PARAMS = ("label_map", "classes", "window", "stride", "entrypoint", "metrics_entrypoint", "prompt", "generation")
"""The params that only some tasks read. A task's spec lists its own."""

_Choices = Annotated[list[Line], Field(min_length=2, max_length=256)]
_ClassNames = Annotated[list[Line], Field(min_length=2, max_length=MOST_CLASSES)]
_Class = Annotated[StrictInt | str, text_or_other(str, StrictInt)]


class Columns(Request):
    input: Line | None = None
    input_pair: Line | None = None
    """The second text of a pair."""
    choices: Annotated[Line | _Choices, text_or_other(Line, _Choices)] | None = None
    """A column of lists, or a column for each choice."""
    label: Line | None = None


def _is_installed(task: str) -> str:
    if find_task(task) is None:
        raise ValueError(f"unknown value {task!r:.80}{suggestion(task, installed_tasks())}")
    return task


def _is_read_by(task: TaskSpec, param: str) -> bool:
    return param in task.params or param.removeprefix("columns.") in task.roles


class TaskParams(TaskModelParams, ProfileParams):
    kind: ClassVar[str]

    task: Annotated[Line, AfterValidator(_is_installed)]
    data: DataUri | None = Field(None, validate_default=True)
    """A table, shards, class folders, plain text or a download; a folder or brace pattern of them; or a hub dataset."""
    columns: Columns = Columns()
    """Each is guessed where only one reading is possible."""
    label_map: dict[str, _Class | None] = Field({}, max_length=100_000)
    """From the data's labels to the model's class names or indices. Null drops the samples with that label."""
    classes: Annotated[_ClassNames | DataUri, text_or_other(DataUri, _ClassNames)] | None = added_field(None)
    """The model's class names in its order, or a file with one on each line."""
    split: Line | None = added_field(None)
    """Which one to read, of a folder that holds several, such as `test`."""
    subset: Line | None = added_field(None)
    """Which one to read, of an `hf://datasets/ORG/NAME` whose card lists several `configs`."""
    encoding: Encoding | None = added_field(None)
    """Of text files without a byte order mark. By default they must be UTF-8."""
    task_args: dict[str, JsonValue] = added_field({})
    """The task's own arguments. A custom task's function gets them as keywords."""
    prompt: Prompt | None = added_field(None)
    generation: Generation | None = added_field(None)
    keep: ColumnNames = added_field([], max_length=256)
    """The data's columns that are copied into the predictions."""
    batch_size: int = Field(32, ge=1, le=65_536)
    limit: int | None = Field(None, ge=1, le=2**53)
    """Score only so many samples: the first, unless `shuffle` holds."""
    shuffle: bool | None = added_field(None)
    """Whether `limit` takes a random sample, by `seed`. By default it does for class folders."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    max_skipped: int = Field(0, ge=0)
    """How many unreadable samples may be left out before the job fails."""
    window: int | None = Field(None, ge=2, le=2**24)
    """The most tokens that a language model sees at once."""
    stride: int | None = Field(None, ge=1, le=2**24)
    """The tokens that each window after a document's first one scores. By default, a whole window."""
    entrypoint: Function | None = None
    """`function(model, batch)`, which gives a dict of per-sample values."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Of `shuffle`, of sampled answers, and of what a custom task and the intervals of its metrics draw."""

    @property
    def task_spec(self) -> TaskSpec:
        return BUILT_IN_TASKS.get(self.task) or installed_tasks()[self.task]

    @property
    def has_labels(self) -> bool:
        return self.kind == "evaluate"

    @property
    def roles(self) -> Mapping[str, Role]:
        """Those of the task's roles that this job reads."""
        return {name: role for name, role in self.task_spec.roles.items() if name != "label" or self.has_labels}

    @property
    def slice_columns(self) -> list[str]:
        return []

    @property
    def kept_columns(self) -> list[str]:
        return list(dict.fromkeys([*self.keep, *self.slice_columns]))

    def parsed_task_args(self) -> Any:
        """Return `task_args` as the task's own model of them, or as they are if it takes any."""
        model = self.task_spec.args
        return model.model_validate(self.task_args) if model else self.task_args

    def uris(self) -> dict[str, str]:
        found = {param: uri for param in ("data", "classes") if isinstance(uri := getattr(self, param), str)}
        for holder, key, path, like in self._nested():
            if uri := uri_in_model(holder[key]) if like == "model" else holder[key]:
                found[path] = uri
        return super().uris() | found

    def wants_gpu(self) -> bool:
        others = (holder[key] for holder, key, _, like in self._nested() if like == "model")
        return any(backend_of(model).capabilities is None for model in (self.model, *others))

    def takes_code(self) -> bool:
        return super().takes_code() or self.task_spec.may_take_code

    def runs_user_code(self) -> bool:
        return super().runs_user_code() or bool(self.why_it_runs_code())

    def most_useful_workers(self) -> int | None:
        """A rank has only one unit's requests open. With twice the samples, a unit's end leaves no slot idle."""
        if not self.endpoint or self.wants_gpu():  # A judge may run on the ranks.
            return None
        return math.ceil(2 * self.endpoint.concurrency / self.batch_size)

    def why_it_runs_code(self) -> str:
        return self.task_spec.why_it_runs_code(self)

    def needs_code(self) -> bool:
        return super().needs_code() or self.task_spec.runs_user_code

    def feeds_gpu_from_cpus(self) -> bool:
        return self.task_spec.input_holds in ("image", "audio", "text or image")

    def advice_on_memory(self) -> str:
        if self.batch_size == 1:
            return "try `dtype` bfloat16, a larger worker, or for a language model a smaller `window`"
        return f"try `batch_size` {self.batch_size // 2}"

    def _nested(self) -> Iterator[NestedParam]:
        return nested_params(self.model_dump(include={"prompt", "task_args"}), self.task_spec)

    @field_validator("data")
    @classmethod
    def _is_given_if_it_is_read(cls, data: str | None, info: ValidationInfo) -> str | None:
        task = find_task(info.data["task"]) if "task" in info.data else None
        if data and task and not task.reads_data:
            raise ValueError(f"{task.name} takes no `data`")
        if not data and (task is None or task.reads_data):
            raise ValueError("Field required")
        return data

    @model_validator(mode="after")
    def _fits_its_task(self) -> Self:
        spec, offered = self.task_spec, self.backend_spec.capabilities
        if self.kind not in spec.kinds:
            raise ValueError(f"{self.task} is not a task of `{self.kind}`, but of `{'` and `'.join(spec.kinds)}`")
        if offered is not None and spec.capability not in offered:
            raise ValueError(f"{self.backend_spec.name}: models cannot do {self.task}")
        if self.endpoint and spec.capability is Capability.LOG_LIKELIHOOD and self.prompt and self.prompt.chat:
            raise ValueError(f"{self.task} needs likelihoods, and an endpoint gives none with `prompt.chat`")
        for name in (*(f"columns.{role}" for role in Columns.model_fields), *TASK_PARAMS):
            is_own = name.partition(".")[0] in type(self).model_fields
            if is_own and attrgetter(name)(self) and not _is_read_by(spec, name):
                readers = sorted(each.name for each in installed_tasks().values() if _is_read_by(each, name))
                raise ValueError(f"`{name}` is not for {self.task}, but for {' or '.join(readers)}")
        for name in spec.required_params:
            if not getattr(self, name):
                shown = next((f", as in {each[name]}" for each in spec.examples.values()), "")
                raise ValueError(f"a {self.task} task needs `{name}`{shown}")
        spec.check_params(self)
        return self

    def _check_args(self) -> None:
        if (declared := self.task_spec.args) is None:
            return
        for name in sorted(self.task_args.keys() - declared.model_fields.keys()):
            raise ValueError(f"{self.task} has no `task_args` {name!r:.80}{suggestion(name, declared.model_fields)}")
        try:
            declared.model_validate(self.task_args)
        except ValidationError as invalid:
            first = invalid.errors()[0]
            path, message = ".".join(map(str, ["task_args", *first["loc"][:2]])), first["msg"]
            raise ValueError(f"`{path}`: {message.removeprefix('Value error, ')}") from None

    @model_validator(mode="after")
    def _fits_its_backend(self) -> Self:
        self._check_args()  # They may name code, which the model's rules ask about.
        self.check_model_params()
        return self
