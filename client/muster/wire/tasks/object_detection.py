"""The spec of `object-detection`."""

from typing import Literal

from pydantic import Field

from muster.wire.base import Request
from muster.wire.specs import Capability, Extra, MetricSpec, Role, TaskSpec
from muster.wire.tasks import image_classification
from muster.wire.uris import IMAGE_SUFFIXES, DataUri


class DetectionArgs(Request):
    images: DataUri | None = None
    """The folder that the data's file names start from. By default it is looked for beside the data."""
    box_format: Literal["xywh", "xyxy"] = "xywh"
    """How the data gives a box, in pixels: left, top, width and height as COCO does, or two corners."""
    min_score: float = Field(0, ge=0, le=1)
    """Detections below it are dropped, which can only lower `map`."""


SPEC = TaskSpec(
    name="object-detection",
    summary="Finds the objects in each image, and scores their boxes as COCO does.",
    capability=Capability.DETECT_OBJECTS,
    roles={
        "input": image_classification.SPEC.roles["input"],
        "label": Role("any", ("objects", "annotations", "label")),
    },
    metrics=dict.fromkeys(("map", "map_50", "map_75"), MetricSpec("higher", is_fraction=True)),
    implementation="muster_workers.tasks.object_detection.task:ObjectDetection",
    metrics_implementation="muster_workers.tasks.object_detection.metrics:DetectionMetrics",
    unscored_args={"images"},
    args=DetectionArgs,
    params={"label_map", "classes"},
    file_suffixes=IMAGE_SUFFIXES,
    extra=Extra("detection", ("pycocotools",)),
    named_in_args={"images": "data"},
    examples={
        "evaluate a detector on COCO": {
            "model": "hf:facebook/detr-resnet-50",
            "data": "s3://datasets/coco/annotations/instances_val2017.json",
            "task_args": {"images": "s3://datasets/coco/val2017/"},
        }
    },
)
