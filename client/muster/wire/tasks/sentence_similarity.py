"""The spec of `sentence-similarity`."""

from muster.wire.base import Request
from muster.wire.specs import Capability, MetricSpec, Role, TaskSpec
from muster.wire.tasks.embedding import Prefix
from muster.wire.tasks.text_classification import PAIRS


class SimilarityArgs(Request):
    prefix: Prefix | None = None
    """What comes before each text, in place of the model's default prompt."""


SPEC = TaskSpec(
    name="sentence-similarity",
    summary="Measures how well the similarity of two texts' vectors follows people's scores.",
    capability=Capability.EMBED_TEXTS,
    roles={
        "input": Role("text", ("sentence1", "input", *(first for first, _ in PAIRS))),
        "input_pair": Role("text", ("sentence2", "input_pair", *(second for _, second in PAIRS))),
        "label": Role("any", ("score", "label", "similarity", "similarity_score", "relatedness_score")),
    },
    metrics={"spearman": MetricSpec("higher"), "pearson": MetricSpec("higher")},
    implementation="muster_workers.tasks.sentence_similarity.task:SentenceSimilarity",
    metrics_implementation="muster_workers.tasks.sentence_similarity.metrics:CorrelationMetrics",
    args=SimilarityArgs,
    examples={
        "evaluate an embedder on scored pairs": {
            "model": "hf:sentence-transformers/all-MiniLM-L6-v2",
            "data": "hf://datasets/sentence-transformers/stsb",
            "split": "test",
        }
    },
)
