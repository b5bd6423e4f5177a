"""Has pycocotools match one image's detections with its labelled objects."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from muster_workers.tasks.object_detection.metrics import THRESHOLDS


class Box(NamedTuple):
    bbox: Sequence[float]
    category: int
    score: float = 1
    is_crowd: bool = False


class Matches(NamedTuple):
    of_detections: dict[int, tuple[int, int]]
    """By position, the thresholds at which each is a hit and those at which it is ignored, as bits."""
    of_truths: dict[int, int]
    """By position, the detection that found each at the lowest threshold."""


def matched(detections: Sequence[Box], truths: Sequence[Box]) -> Matches:
    """Detections past the best 100 of their category are left out."""
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_as_coco(truths), _as_coco(detections), "bbox")
        evaluation.params.catIds = sorted({each.category for each in (*detections, *truths)})
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [[-np.inf, np.inf]], ["all"]
        evaluation.evaluate()
    found, bits = Matches({}, {}), 1 << np.arange(THRESHOLDS)
    for own in filter(None, evaluation.evalImgs):
        hits, ignored = (bits @ (np.asarray(own[name]) > 0) for name in ("dtMatches", "dtIgnore"))
        found.of_detections.update(
            {key - 1: (int(a), int(b)) for key, a, b in zip(own["dtIds"], hits, ignored, strict=True)}
        )
        found.of_truths.update(
            {key - 1: int(by) - 1 for key, by in zip(own["gtIds"], own["gtMatches"][0], strict=True) if by}
        )
    return found


def _as_coco(boxes: Sequence[Box]) -> Any:
    """Number the boxes from 1, since pycocotools takes the id 0 for "no match"."""
    annotations = [
        {"id": key, "image_id": 1, "category_id": category, "bbox": list(bbox), "score": score, "iscrowd": is_crowd}
        | {"area": bbox[2] * bbox[3]}
        for key, (bbox, category, score, is_crowd) in enumerate(boxes, 1)
    ]
    coco: Any = COCO()
    coco.dataset = {"images": [{"id": 1}], "annotations": annotations, "categories": []}
    coco.createIndex()
    return coco
