"""The spec of `text-classification`."""

from muster.wire.specs import Capability, Role, TaskSpec
from muster.wire.tasks.classification import LABEL, METRICS

PAIRS = (
    ("question", "passage"),
    *(("text_a", "text_b"), ("text", "text_pair"), ("text1", "text2"), ("sentence1", "sentence2")),
    *(("sentence_a", "sentence_b"), ("question1", "question2"), ("question", "sentence"), ("premise", "hypothesis")),
)
"""The usual names of two columns that hold a pair of texts."""

SPEC = TaskSpec(
    name="text-classification",
    summary="Gives each text, or pair of texts, one class.",
    capability=Capability.CLASSIFY_TEXTS,
    roles={
        # With the names of pairs, so that a table with three such texts is refused, not scored on some of them.
        "input": Role("text", ("text", "sentence", "input", *(name for pair in PAIRS for name in pair))),
        "input_pair": Role("text", optional=True),
        "label": LABEL,
    },
    metrics=METRICS,
    implementation="muster_workers.tasks.text_classification.task:TextClassification",
    metrics_implementation="muster_workers.tasks.classification.metrics:ClassificationMetrics",
    params={"label_map", "classes"},
    examples={
        "evaluate by slice, and require an accuracy": {
            "model": "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            "data": "s3://datasets/reviews.csv",
            "columns": {"input": "text"},
            "slices": ["language"],
            "keep": ["id", "text"],
            "require": {"accuracy": {"min": 0.9}},
        },
        "evaluate": {
            "model": "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            "data": "s3://datasets/sst2/dev.tsv",
            "columns": {"input": "text_a", "label": "label"},
        },
        "evaluate on a dataset of the hub": {
            "model": "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            "data": "hf://datasets/nyu-mll/glue",
            "subset": "sst2",
            "split": "validation",
        },
    },
)
