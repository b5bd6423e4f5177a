from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from muster.wire.tasks.object_detection import DetectionArgs
from muster_workers.base.blocks import Block, Picture, Pictures, Table
from muster_workers.base.failures import BadInput
from muster_workers.base.numbers import percent
from muster_workers.data.cell_refs import Unreadable
from muster_workers.interfaces.samples import Sample, as_image, content_hash
from muster_workers.interfaces.task import Columns, Predicted, Scores, Summary, Task, TaskContext, columns_of
from muster_workers.models.capabilities import Detections, Detector, Prepared
from muster_workers.models.versions import versions_of
from muster_workers.tasks.object_detection.categories import match_categories
from muster_workers.tasks.object_detection.drawing import Drawn, with_boxes
from muster_workers.tasks.object_detection.listing import BoxLister, Truth
from muster_workers.tasks.object_detection.matching import Box, matched
from muster_workers.tasks.object_detection.metrics import MATCHES, ORDER, TRUTHS, Precisions

_SURE = 0.5
"""The score from which a detection is drawn, and counts among an image's mistakes."""
_OBJECT = pa.struct({"bbox": pa.list_(pa.float64()), "class": pa.int64(), "name": pa.string(), "score": pa.float64()})
_MATCH = pa.struct({"class": pa.int64(), "score": pa.float64(), "hits": pa.int16(), "ignored": pa.int16()})
_OUTPUTS = pa.schema({"objects": pa.list_(_OBJECT)})
_SCORES = pa.schema(
    {"correct": pa.bool_(), "found": pa.int64(), "missed": pa.int64(), "wrong": pa.int64(), "overflowing": pa.int64()}
    | {"objects": pa.list_(_OBJECT), MATCHES: pa.list_(_MATCH), TRUTHS: pa.list_(pa.int64()), ORDER: pa.int64()}
)


class _Label(NamedTuple):
    truths: list[Box]
    order: int


class ObjectDetection(Task[Detector]):
    lister = BoxLister
    prepares_slowly = True
    args: DetectionArgs

    def __init__(self, model: Detector, context: TaskContext) -> None:
        super().__init__(model, context)
        classes, labels = context.classes or model.classes, context.contents.labels
        self._matching = match_categories(labels, classes, self.params.label_map, share_numbers=bool(context.classes))
        self._names = dict(enumerate(classes or ()))
        self._sizes: dict[int, tuple[int, int]] = {}
        """Of the images that are prepared and not yet scored."""

    @classmethod
    def sample_hash(cls, sample: Sample) -> int:
        return content_hash(sample.label, {"input": sample.cells["input"]})

    def prepare(self, sample: Sample) -> object:
        image = _image_of(sample)
        self._sizes[sample.number] = image.size
        return self.model.encode(image)

    def predict(self, samples: Iterable[Prepared]) -> Iterator[Predicted]:
        for sample, found in self.model.detect(samples):
            objects = list(self._objects(found))
            yield Predicted(
                [sample], columns_of([{"objects": objects}], _OUTPUTS), (objects, self._sizes.pop(sample.number))
            )

    def preprocessing(self) -> dict[str, Any]:
        return self.model.facts.preprocessing | {"min_score": self.args.min_score}

    def read_label(self, sample: Sample) -> _Label:
        truths, class_of = (Truth(*each) for each in super().read_label(sample)), self._matching.class_of
        boxes = [Box(bbox, class_of[name], is_crowd=is_crowd) for bbox, name, is_crowd in truths if name in class_of]
        key = sample.cells.get("image_id")
        return _Label(boxes, key if isinstance(key, int) and abs(key) < 2**63 else sample.number)

    def score(self, predicted: Predicted, labels: Sequence[_Label]) -> Columns:
        [(truths, order)], (objects, (width, height)) = labels, predicted.details
        detections = _boxes(objects)
        matches = [
            {
                "class": detections[position].category,
                "score": detections[position].score,
                "hits": hits,
                "ignored": ignored,
            }
            for position, (hits, ignored) in sorted(matched(detections, truths).of_detections.items())
        ]
        verdicts = [each.verdict for each in self._verdicts(detections, truths)]
        row = {
            name: verdicts.count(verdict)
            for name, verdict in {"found": "right", "missed": "missed", "wrong": "wrong"}.items()
        }
        row["overflowing"] = sum(
            x + w > 1.1 * width or y + h > 1.1 * height or min(w, h) < 0 for (x, y, w, h), *_ in truths
        )
        statistics = {MATCHES: matches, TRUTHS: [each.category for each in truths if not each.is_crowd], ORDER: order}
        return columns_of([row | statistics | {"objects": objects, "correct": set(verdicts) <= {"right"}}], _SCORES)

    def summarize(self, scores: Scores) -> Summary:
        truths = pc.list_flatten(scores.table[TRUTHS]).to_numpy()
        if (outside := pc.sum(scores.table["overflowing"]).as_py()) > len(truths) / 5 > 0:
            raise BadInput(
                f"Read as {self.args.box_format}, {outside:,} of the data's boxes do not lie within their images; "
                "check `task_args.box_format`"
            )
        names = {index: name for name, index in reversed(self._matching.class_of.items())}
        rows = [
            (names[index], int((truths == index).sum()), float(own.mean()), float(own[0]))
            for index, own in Precisions(scores.table).by_category(np.ones(len(scores.table))).items()
        ]
        by_category = Table(
            "By category", sorted(rows, key=lambda row: -row[1]), ["Category", "Objects", "AP", "AP at 0.5"]
        )
        return Summary([self._worst(scores), by_category], self._matching.warnings, versions=versions_of("pycocotools"))

    def published(self, rows: pa.Table) -> pa.Table:
        return rows.drop_columns("overflowing")

    def _objects(self, found: Detections) -> Iterator[dict[str, Any]]:
        for row in np.argsort(-found.scores, kind="stable"):
            (left, top, right, bottom), index = found.boxes[row].tolist(), int(found.classes[row])
            if (score := float(found.scores[row])) >= self.args.min_score:
                bbox = [left, top, right - left, bottom - top]
                yield {"bbox": bbox, "class": index, "name": self._names.get(index), "score": score}

    def _verdicts(self, detections: Sequence[Box], truths: Sequence[Box]) -> list[Drawn]:
        """Judge the sure detections at the lowest threshold. One that lies in a crowd is neither right nor wrong."""
        names = {index: name for name, index in self._matching.class_of.items()} | self._names
        matches = matched(sure := [each for each in detections if each.score >= _SURE], truths)
        missed = (
            each for position, each in enumerate(truths) if position not in matches.of_truths and not each.is_crowd
        )
        drawn = [Drawn(each.bbox, "missed", names[each.category]) for each in missed]
        for position, (hits, ignored) in sorted(matches.of_detections.items()):
            bbox, index, score, _ = sure[position]
            if not ignored & 1:
                drawn.append(
                    Drawn(bbox, "right" if hits & 1 else "wrong", f"{names.get(index, index)} {percent(score, 0)}")
                )
        return drawn

    def _worst(self, scores: Scores) -> Block:
        rows, pictures = scores.worst(pc.add(scores.table["missed"], scores.table["wrong"])), []
        for row, sample in zip(map(scores.row, rows), scores.fetch(rows), strict=True):
            with suppress(Unreadable):  # gone since it was scored
                drawn = self._verdicts(_boxes(row["objects"]), self.read_label(sample).truths)
                counts = ", ".join(f"{row[name]} {name}" for name in ("found", "missed", "wrong"))
                pictures.append(
                    Picture(with_boxes(_image_of(sample), drawn), [counts, f"#{sample.number} {sample.name}"])
                )
        note = (
            f"The images with the most mistakes, among detections with a score of {_SURE} or more. "
            "Green is right, blue was missed, and red is wrong."
        )
        return Pictures("Worst mistakes", pictures, are_large=True, note=note)


def _boxes(objects: Sequence[dict[str, Any]]) -> list[Box]:
    return [Box(each["bbox"], each["class"], each["score"]) for each in objects]


def _image_of(sample: Sample) -> Image.Image:
    """Return the image as its boxes were drawn on it: upright, unless the data gives its size as it is stored."""
    size = None
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        size = round(float(sample.cells["width"])), round(float(sample.cells["height"]))
    for upright in (True, False):
        image = as_image(sample.cells["input"], upright=upright)
        if size in (None, (0, 0), image.size):
            return image
    raise Unreadable(f"its size is {image.size}, but its boxes are for {size}")
