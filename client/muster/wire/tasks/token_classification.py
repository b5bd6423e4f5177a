"""The spec of `token-classification`."""

from pydantic import Field, field_validator

from muster.wire.base import Line, Request
from muster.wire.specs import Capability, MetricSpec, Role, TaskSpec


class TaggingArgs(Request):
    types: list[Line] | None = Field(None, min_length=1, max_length=1024)
    """The entity types that count, such as PER. By default all do."""

    @field_validator("types", mode="before")
    @classmethod
    def _may_be_one_text(cls, types: object) -> object:
        return [name.strip() for name in types.split(",")] if isinstance(types, str) else types


SPEC = TaskSpec(
    name="token-classification",
    summary="Tags each word, and scores the entities that the tags mark.",
    capability=Capability.CLASSIFY_TOKENS,
    roles={
        "input": Role("text", ("tokens", "words", "input", "text", "sentence")),
        "label": Role("any", ("ner_tags", "tags", "labels", "label", "ner")),
    },
    metrics=dict.fromkeys(("precision", "recall", "f1"), MetricSpec("higher", is_fraction=True)),
    implementation="muster_workers.tasks.token_classification.task:TokenClassification",
    metrics_implementation="muster_workers.tasks.token_classification.metrics:EntityMetrics",
    main_metric="f1",
    args=TaggingArgs,
    params={"label_map", "classes", "window"},
    examples={
        "evaluate named entities on a CoNLL file": {
            "model": "hf:dslim/bert-base-NER",
            "data": "s3://datasets/test.conll",
            "task_args": {"types": ["PER", "ORG", "LOC"]},
        }
    },
)
