"""The spec of `feature-extraction`."""

from muster.wire.base import Document, Request
from muster.wire.specs import Capability, Role, TaskSpec
from muster.wire.tasks.embedding import Prefix
from muster.wire.uris import IMAGE_SUFFIXES

IMAGE_COLUMNS = ("image", "img", "path", "image_path", "file", "filename", "file_name")


class FeatureArgs(Request):
    normalize: bool = False
    """Scale each vector to length 1. A model whose own files say so does that anyway."""
    prefix: Prefix | None = None
    """What comes before each text, in place of the model's default prompt."""
    document: Document = "line"
    """What one text of a plain text file is."""


SPEC = TaskSpec(
    name="feature-extraction",
    summary="Gives each text or image a vector.",
    capability=Capability.EMBED_TEXTS,
    roles={"input": Role("text or image", ("text", "sentence", "content", "document", "input", *IMAGE_COLUMNS))},
    metrics={},
    implementation="muster_workers.tasks.feature_extraction.task:FeatureExtraction",
    args=FeatureArgs,
    file_suffixes=IMAGE_SUFFIXES,
    kinds=("predict",),
    examples={
        "embed texts": {
            "model": "hf:intfloat/e5-small-v2",
            "data": "s3://datasets/articles.parquet",
            "keep": ["id"],
            "output": "s3://results/vectors",
            "task_args": {"prefix": "passage: ", "normalize": True},
        }
    },
)
