"""The spec of `image-classification`."""

from pydantic import Field, StrictInt

from muster.wire.base import Request
from muster.wire.specs import Capability, Role, TaskSpec
from muster.wire.tasks.classification import LABEL, METRICS
from muster.wire.uris import IMAGE_SUFFIXES


class ImageArgs(Request):
    upright: bool = True
    """Turn each image as its EXIF tag says, as a viewer does."""
    image_size: StrictInt | None = Field(None, ge=1, le=8192)
    """The side of the square that the model gets, in place of its own."""


SPEC = TaskSpec(
    name="image-classification",
    summary="Gives each image one class.",
    capability=Capability.CLASSIFY_IMAGES,
    roles={
        "input": Role("image", ("image", "img", "input", "path", "image_path", "file", "filename", "file_name", "url")),
        "label": LABEL,
    },
    metrics=METRICS,
    implementation="muster_workers.tasks.image_classification.task:ImageClassification",
    metrics_implementation="muster_workers.tasks.classification.metrics:ClassificationMetrics",
    args=ImageArgs,
    unscored_args={"image_size"},
    params={"label_map", "classes"},
    file_suffixes=IMAGE_SUFFIXES,
    examples={
        "evaluate a random sample of a split's images": {
            "model": "timm:resnet18",
            "model_args": {"num_classes": 2},
            "weights": "s3://models/pets.safetensors",
            "data": "s3://datasets/pets/",
            "split": "test",
            "classes": ["cat", "dog"],
            "limit": 1000,
            "shuffle": True,
            "task_args": {"image_size": 288, "upright": True},
        }
    },
)
