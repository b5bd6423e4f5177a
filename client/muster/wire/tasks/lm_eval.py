"""The spec of `lm-eval`, and what its result says about its tasks."""

import re
from typing import TYPE_CHECKING

from pydantic import Field, field_validator

from muster.wire.base import Line, Reply, Request
from muster.wire.specs import Capability, Extra, TaskSpec
from muster.wire.uris import DataUri

if TYPE_CHECKING:
    from muster.wire.task_params import TaskParams

# These are known by name, so that the API can ask for the scope. A rank looks into every task's files besides.
_RUNS_THE_OUTPUT = re.compile(r"(humaneval|mbpp|cruxeval|longproc).*|.*robustness_math.*|score_robustness")


class LmEvalArgs(Request):
    tasks: list[Line] = Field(min_length=1, max_length=1024)
    """The names of lm-eval's tasks, groups and tags, or of those in `code`. A name may have wildcards."""
    datasets: dict[Line, dict[Line, DataUri]] = Field({}, max_length=1024)
    """For a task, the data of each of its splits, in place of the hub's copy."""
    confirm_run_unsafe_code: bool = False
    """Let the tasks run the model's output, and metrics that they fetch from the hub. It needs the `code` scope."""

    @field_validator("tasks", mode="before")
    @classmethod
    def _may_be_one_text(cls, tasks: object) -> object:
        return [name.strip() for name in tasks.split(",")] if isinstance(tasks, str) else tasks


class LmEvalTask(Reply):
    version: str | None
    output_type: str
    shots: int
    documents: int
    """In its split, whatever `limit` took of them."""
    dataset_revision: str | None
    """The commit that was read, if the dataset came from the hub."""


class LmEvalMean(Reply):
    """How a metric follows from the predictions."""

    column: str
    tasks: list[str]
    """It is the mean over the samples of these tasks."""
    weight_by_size: bool = True
    """Otherwise it is the mean of the tasks' own means."""


class LmEvalResult(Reply):
    tasks: dict[str, LmEvalTask]
    means: dict[str, LmEvalMean]
    """By name, the metrics that are means, and so can be compared."""


def _check(params: "TaskParams") -> None:
    if params.recorded_column:
        raise ValueError("a recorded: model has no data to read here; score its outputs with text-generation")
    for name in ("template", "target", "shots_data"):
        if params.prompt and getattr(params.prompt, name):
            raise ValueError(f"`prompt.{name}` is not for {params.task}, whose tasks bring their own prompts and shots")
    for name in ("split", "subset"):
        if getattr(params, name):
            raise ValueError(f"`{name}` is not for {params.task}; see `task_args.datasets`")
    if params.kept_columns:
        raise ValueError(f"`keep` and `slices` are not for {params.task}, which has a metric for each of its tasks")
    if params.shuffle:
        raise ValueError(f"`shuffle` is not for {params.task}, where `limit` takes the first documents of each task")


def _why_it_runs_code(params: "TaskParams") -> str:
    args: LmEvalArgs = params.parsed_task_args()
    if name := next(filter(_RUNS_THE_OUTPUT.fullmatch, args.tasks), None):
        return f"The task {name} runs the model's output as a program"
    if params.code and not params.backend_spec.runs_user_code:
        return "A task's own YAML may run any code"
    return "`confirm_run_unsafe_code` lets a task run the model's output" if args.confirm_run_unsafe_code else ""


SPEC = TaskSpec(
    name="lm-eval",
    summary="Runs tasks and groups of EleutherAI's lm-evaluation-harness, with its prompts and its scores.",
    capability=Capability.GENERATE,
    roles={},
    metrics={},
    implementation="muster_workers.tasks.lm_eval.task:LmEval",
    metrics_implementation="muster_workers.tasks.lm_eval.metrics:LmEvalMetrics",
    args=LmEvalArgs,
    unscored_args={"tasks", "datasets", "confirm_run_unsafe_code"},
    params={"prompt", "generation", "window"},
    kinds=("evaluate",),
    extra=Extra("lm-eval", ("lm_eval", "datasets")),
    reads_data=False,
    may_take_code=True,
    check_params=_check,
    named_in_args={"datasets.*.*": "data"},
    why_it_runs_code=_why_it_runs_code,
    examples={
        "evaluate on MMLU with five shots": {
            "model": "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
            "task_args": {"tasks": ["mmlu"]},
            "prompt": {"shots": 5, "chat": False},
        },
        "evaluate on your own copy of GSM8K": {
            "model": "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
            "task_args": {
                "tasks": ["gsm8k"],
                "datasets": {
                    "gsm8k": {"train": "s3://datasets/gsm8k/train.jsonl", "test": "s3://datasets/gsm8k/test.jsonl"}
                },
            },
            "prompt": {"chat": True},
        },
    },
)
