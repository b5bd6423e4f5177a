"""The specs of kinds, tasks and model back ends.

A spec is all that the API needs to validate a request. It names its implementation by a string, `MODULE:CLASS`, so
that only a rank imports torch.
"""

import pkgutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from muster.wire.base import Params, Request, Result

if TYPE_CHECKING:
    from muster.wire.task_params import TaskParams

Examples = Mapping[str, Mapping[str, Any]]
"""Valid `params` for the OpenAPI document, each under a summary."""

Direction = Literal["higher", "lower"]
"""Which values of a metric are the better ones."""


@dataclass(frozen=True, kw_only=True)
class KindSpec:
    name: str
    params: type[Params]
    result: type[Result]
    implementation: str
    """A subclass of `Kind` for a gang, or of `Controller`."""
    examples: Examples
    runs_on: Literal["gang", "controller"] = "gang"
    """A controller works inside the service, and holds no CPUs."""
    runs_a_program: bool = False
    """Whether each rank starts a user's program, which saves files as it goes and gets `grace_s` when it is stopped."""
    preemptible: bool = True
    """The default of a job's field. It is false where a stop would lose work."""


class Capability(Enum):
    """What a task needs of its model. `muster_workers.models.capabilities` has a protocol for each."""

    CLASSIFY_IMAGES = auto()
    CLASSIFY_TEXTS = auto()
    LOG_LIKELIHOOD = auto()
    GENERATE = auto()
    EMBED_TEXTS = auto()
    EMBED_IMAGES = auto()
    EXTRACT_ANSWERS = auto()
    CLASSIFY_TOKENS = auto()
    DETECT_OBJECTS = auto()
    TRANSCRIBE = auto()
    TORCH_MODULE = auto()


class Role(NamedTuple):
    """What one of the data's columns is to a task."""

    holds: Literal["text", "image", "text or image", "audio", "class", "choices", "any"]
    """A `class` is a name or a number, read as text. With `any`, lists and records stay as they are."""
    names: tuple[str, ...] = ()
    """The column's usual names, in lower case, by which it is found unless `columns` names it."""
    optional: bool = False


class MetricSpec(NamedTuple):
    better: Direction | None
    """None for a count, which ranks no model."""
    is_fraction: bool = False
    """Whether it runs from 0 to 1. The report draws such metrics on one axis."""
    optional: bool = False
    """Whether some results lack it, as `roc_auc` needs exactly two classes."""
    needs_equal: str | None = None
    """Another metric, which must be equal in two results for this one to rank them."""


class Extra(NamedTuple):
    """One of the package's optional sets of libraries."""

    name: str
    modules: tuple[str, ...]
    """By these a rank knows whether it is installed."""


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    name: str
    summary: str
    """One sentence, for `muster evaluate --help` and the OpenAPI document."""
    capability: Capability
    roles: Mapping[str, Role]
    """By their names in `columns`. A task without roles gets every column."""
    metrics: Mapping[str, MetricSpec]
    implementation: str
    """A subclass of `Task`."""
    metrics_implementation: str = "muster_workers.interfaces.task_metrics:TaskMetrics"
    """It must not import torch. By default, each metric is the mean of the predictions' column of that name."""
    chosen_metrics: Callable[["TaskParams"], Collection[str]] | None = None
    """Returns their names, if a job's params choose among them."""
    main_metric: str | None = None
    """The one that listings show and rank by. By default it is the first that has a direction."""
    args: type[Request] | None = Request
    """The model of its `task_args`, or None if it takes any."""
    unscored_args: Collection[str] = ()
    """Those that only suit a model to the task, or choose metrics. Jobs that differ in them share a leaderboard."""
    params: Collection[str] = ()
    """Those of `TASK_PARAMS` that it reads."""
    required_params: Collection[str] = ()
    file_suffixes: tuple[str, ...] = ()
    """The endings of the files that its tables may name. The SDK uploads those with the table."""
    kinds: tuple[str, ...] = ("evaluate", "predict")
    """Those that can run it. Its examples are of the first."""
    extra: Extra | None = None
    reads_data: bool = True
    """Whether its samples come from the param `data`."""
    runs_user_code: bool = False
    may_take_code: bool = False
    """Whether it has a use for the param `code` besides the model's."""
    check_params: Callable[["TaskParams"], None] = lambda _: None
    """Raises `ValueError` if params that are each valid do not fit together."""
    named_in_args: Mapping[str, Literal["data", "model"]] = field(default_factory=dict)
    """The dotted paths within `task_args` that name data or a model. A `*` stands for any key."""
    why_it_runs_code: Callable[["TaskParams"], str] = lambda _: ""
    """Returns what, in one job's params, makes the task run code, such as "`pass@1` runs the model's output"."""
    examples: Examples = field(default_factory=dict)
    """They need not name the `task`."""

    def metrics_of(self, params: "TaskParams") -> Collection[str]:
        """Return the names of the metrics that a job may have, or none if only its result can tell."""
        return self.chosen_metrics(params) if self.chosen_metrics else self.metrics.keys()

    @property
    def input_holds(self) -> str:
        return self.roles["input"].holds if self.roles else "any"


@dataclass(frozen=True, kw_only=True)
class BackendSpec:
    name: str
    """What stands before the colon in `model`."""
    implementation: str
    """A subclass of `ModelBackend`."""
    params: Collection[str]
    """Which of `revision`, `model_args`, `code`, `trust_remote_code` and `endpoint` it takes."""
    required_params: Collection[str] = ()
    check_model_name: Callable[[str], object] = str
    """Raises `ValueError` if what follows the colon is malformed."""
    names_a_uri: Callable[[str], bool] = lambda _: False
    """Whether what follows the colon is a URI, which is then confined like any other."""
    runs_user_code: bool = False
    libraries: tuple[str, ...] = ()
    """The packages whose versions a result states."""
    capabilities: Collection[Capability] | None = None
    """All that it offers, if its models are no torch modules. Such a model has no weights here, and needs no GPU."""


def specs_in(package: str) -> dict[str, Any]:
    """Return the `SPEC` of each of the package's modules that has one, by name."""
    names = (module.name for module in pkgutil.iter_modules(import_module(package).__path__, f"{package}."))
    specs = (getattr(import_module(name), "SPEC", None) for name in names)
    return {spec.name: spec for spec in specs if spec}
