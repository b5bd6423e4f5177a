"""The spec of `language-modeling`."""

from typing import TYPE_CHECKING

from muster.wire.base import Document, Request
from muster.wire.specs import Capability, MetricSpec, Role, TaskSpec

if TYPE_CHECKING:
    from muster.wire.task_params import TaskParams


class LanguageArgs(Request):
    document: Document = "file"
    """What one document of a plain text file is."""


def _check(params: "TaskParams") -> None:
    if params.endpoint:
        raise ValueError("an endpoint cannot do language-modeling, which needs the model's tokenizer to cut windows")


SPEC = TaskSpec(
    name="language-modeling",
    summary="Measures a language model's perplexity on documents.",
    capability=Capability.LOG_LIKELIHOOD,
    roles={"input": Role("text", ("text", "content", "document", "sentence", "input"))},
    metrics={
        "token_perplexity": MetricSpec("lower", needs_equal="tokens"),
        "word_perplexity": MetricSpec("lower"),
        "bits_per_byte": MetricSpec("lower"),
        "tokens": MetricSpec(None),
    },
    implementation="muster_workers.tasks.language_modeling.task:LanguageModeling",
    metrics_implementation="muster_workers.tasks.language_modeling.metrics:PerplexityMetrics",
    main_metric="bits_per_byte",
    args=LanguageArgs,
    params={"window", "stride"},
    check_params=_check,
    examples={
        "evaluate on the paragraphs of a Latin-1 text": {
            "model": "hf:distilbert/distilgpt2",
            "data": "s3://datasets/book.txt",
            "encoding": "iso-8859-1",
            "task_args": {"document": "paragraph"},
        }
    },
)
