"""The spec of `question-answering`."""

from pydantic import Field, StrictInt

from muster.wire.base import Request
from muster.wire.specs import Capability, MetricSpec, Role, TaskSpec


class AnswerArgs(Request):
    max_answer_tokens: StrictInt = Field(30, ge=1, le=4096)
    no_answer: bool | None = None
    """Whether the model may say that the context has no answer. By default it may if the data has such questions."""


SPEC = TaskSpec(
    name="question-answering",
    summary="Finds the span of a context that answers each question.",
    capability=Capability.EXTRACT_ANSWERS,
    roles={
        "input": Role("text", ("question", "query", "input")),
        "input_pair": Role("text", ("context", "passage", "paragraph", "document", "input_pair")),
        "label": Role("any", ("answers", "answer", "answer_text", "label")),
    },
    metrics=dict.fromkeys(("exact_match", "f1"), MetricSpec("higher", is_fraction=True)),
    main_metric="f1",
    implementation="muster_workers.tasks.question_answering.task:QuestionAnswering",
    metrics_implementation="muster_workers.interfaces.task_metrics:TextMetrics",
    args=AnswerArgs,
    params={"window"},
    examples={
        "evaluate on SQuAD's JSON": {
            "model": "hf:distilbert/distilbert-base-cased-distilled-squad",
            "data": "s3://datasets/squad/dev-v1.1.json",
        }
    },
)
