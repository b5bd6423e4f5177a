"""The spec of `text-generation`."""

import re
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from muster.wire.base import Request, suggestion
from muster.wire.endpoints import Endpoint
from muster.wire.models import ModelName, TaskModelParams
from muster.wire.specs import Capability, MetricSpec, Role, TaskSpec
from muster.wire.tasks.prompted import check_prompt
from muster.wire.templates import Template, columns_in

if TYPE_CHECKING:
    from muster.wire.task_params import TaskParams

PASS_AT = re.compile(r"pass@([1-9]\d{0,3})")
OUTPUT = "output"
"""The place of the model's answer in a judge's template."""

_FRACTION = MetricSpec("higher", is_fraction=True, optional=True)
_OTHER = MetricSpec("higher", optional=True)
METRICS = {
    **dict.fromkeys(("exact_match", "number_match", "f1", "rouge_l"), _FRACTION),
    **dict.fromkeys(("bleu", "chrf", "judge"), _OTHER),
}


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"is no regular expression: {error}") from None
    return pattern


Pattern = Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_compiles)]


class Judge(Request):
    model: ModelName
    endpoint: Endpoint | None = None
    template: Template
    """What the judge is asked. Its places are the data's columns, and `{output}` for the answer."""
    extract: Pattern | None = None
    """Finds the verdict in its reply: a number, or a word such as yes or no. By default it is the whole reply."""
    chat: bool | None = None
    """Whether to ask it through its chat template. By default it is, unless it is known to have none."""
    max_new_tokens: int = Field(256, ge=1, le=2**20)

    def params(self, code: str | None) -> TaskModelParams:
        """Return the judge as a model of its own. `code` is the job's, which holds a `python:` judge."""
        own_code = code if self.model.startswith("python:") else None
        return TaskModelParams(model=self.model, endpoint=self.endpoint, code=own_code)

    @model_validator(mode="after")
    def _can_judge(self) -> Self:
        if OUTPUT not in columns_in(self.template):
            raise ValueError("its `template` needs the place {output}, or the judge would not see the answer")
        if self.model.startswith("recorded:"):
            raise ValueError("a recorded: model cannot judge")
        try:
            self.params("/code")
        except ValueError as invalid:
            raise ValueError(invalid.errors()[0]["msg"].removeprefix("Value error, ")) from None  # type: ignore[attr-defined]
        return self


class GenerationArgs(Request):
    extract: Pattern | None = None
    """Finds the answer in an output: its last match, and of that the first group if it has one."""
    target_extract: Pattern | None = None
    """Finds the right answer in a label, in the same way."""
    metrics: list[str] | None = Field(None, min_length=1, max_length=32)
    """By default `exact_match`, or `judge` if there is one. The first right-or-wrong one marks samples as wrong."""
    judge: Judge | None = None
    run_timeout_s: float = Field(10, gt=0, le=3600)
    """How long `pass@K` lets one answer run with its tests."""

    @property
    def wanted(self) -> list[str]:
        """The names of the metrics."""
        return list(dict.fromkeys([*(self.metrics or ()), *(["judge"] if self.judge else ())])) or ["exact_match"]

    @property
    def passes(self) -> dict[str, int]:
        """The K of each `pass@K` metric."""
        return {name: int(found[1]) for name in self.wanted if (found := PASS_AT.fullmatch(name))}

    @field_validator("metrics", mode="before")
    @classmethod
    def _may_be_one_text(cls, metrics: object) -> object:
        return [name.strip() for name in metrics.split(",")] if isinstance(metrics, str) else metrics

    @field_validator("metrics")
    @classmethod
    def _are_known(cls, metrics: list[str] | None) -> list[str] | None:
        for name in metrics or ():
            if name not in METRICS and not PASS_AT.fullmatch(name):
                raise ValueError(f"unknown metric {name!r:.80}{suggestion(name, [*METRICS, 'pass@1'])}")
        return metrics


def _check(params: "TaskParams") -> None:
    check_prompt(params)
    args: GenerationArgs = params.parsed_task_args()
    if not params.has_labels and (args.metrics or args.judge or args.target_extract):
        raise ValueError("`metrics`, `judge` and `target_extract` score answers, so they are for `evaluate`")
    answers = (params.generation and params.generation.n) or 1
    if "judge" in args.wanted and not args.judge:
        raise ValueError("the metric `judge` needs `task_args.judge`, with its `model` and `template`")
    is_judged_by_code = bool(args.judge and args.judge.model.startswith("python:"))
    if is_judged_by_code and not params.code:
        raise ValueError("a python: judge needs `code`, the URI of its .py file, folder or zip")
    if params.code and not is_judged_by_code and not params.backend_spec.runs_user_code:
        raise ValueError("`code` is only for a python: model or judge")
    if params.recorded_column:
        return  # Only the data knows how many answers it has.
    if answers > 1 and not (params.generation and params.generation.temperature):
        raise ValueError("`generation.n` needs a `temperature` above 0, or all answers would be the same")
    for name, needed in args.passes.items():
        if needed > answers:
            raise ValueError(f"`{name}` needs `generation.n` of at least {needed}")


def _why_it_runs_code(params: "TaskParams") -> str:
    if passes := params.parsed_task_args().passes:
        return f"`{next(iter(passes))}` runs the model's output as a program"
    return "The judge is a python: model" if params.code and not params.backend_spec.runs_user_code else ""


SPEC = TaskSpec(
    name="text-generation",
    summary="Has a language model write an answer to each prompt, and scores it against the right ones.",
    capability=Capability.GENERATE,
    roles={
        "input": Role("text", ("prompt", "input", "question", "problem", "instruction", "messages", "source", "text")),
        "label": Role(
            "any", ("label", "answer", "answers", "target", "targets", "reference", "references", "gold", "summary")
        ),
    },
    metrics=METRICS,
    implementation="muster_workers.tasks.text_generation.task:TextGeneration",
    metrics_implementation="muster_workers.tasks.text_generation.metrics:GenerationMetrics",
    chosen_metrics=lambda params: params.parsed_task_args().wanted,
    args=GenerationArgs,
    unscored_args={"metrics"},
    params={"prompt", "generation", "window"},
    may_take_code=True,
    check_params=_check,
    named_in_args={"judge.model": "model"},
    why_it_runs_code=_why_it_runs_code,
    examples={
        "evaluate a chat model's answers to word problems, after five shots": {
            "model": "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
            "data": "s3://datasets/gsm8k/test.jsonl",
            "prompt": {
                "template": "Question: {question}\nAnswer:",
                "target": "{answer}",
                "chat": True,
                "shots": 5,
                "shots_data": "s3://datasets/gsm8k/train.jsonl",
            },
            "generation": {"max_new_tokens": 256, "stop": ["Question:"]},
            "task_args": {
                "extract": r"-?\d[\d,]*(?:\.\d+)?",
                "target_extract": "#### (.+)",
                "metrics": ["number_match"],
            },
        },
        "evaluate an endpoint's translations": {
            "model": "openai:my-model",
            "endpoint": {"url": "https://llm.example.com/v1", "api_key": "YOUR_KEY", "concurrency": 16},
            "data": "s3://datasets/en-de.jsonl",
            "prompt": {"template": "Translate into German: {source}", "target": "{reference}", "chat": True},
            "task_args": {"metrics": ["bleu", "chrf"]},
        },
        "score outputs that exist already": {
            "model": "recorded:output",
            "data": "s3://results/predictions.parquet",
            "task_args": {"metrics": ["f1", "rouge_l"]},
        },
    },
)
