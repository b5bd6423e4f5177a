"""Finds each image's file and its size, and brings its boxes into one form."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from muster.wire.tasks.object_detection import DetectionArgs
from muster_workers.base.failures import BadInput
from muster_workers.data.formats.coco import Coco
from muster_workers.data.formats.delimited import Column
from muster_workers.data.records import Source
from muster_workers.data.schemes.registry import beside
from muster_workers.interfaces.listing import SampleLister
from muster_workers.interfaces.samples import Sample
from muster_workers.tasks.prompting.cells import parsed

FACTS = ("image_id", "width", "height")
"""The columns that are read where the data has them."""

_BOX_KEYS = ("bbox", "box", "boxes", "bboxes")
_CATEGORY_KEYS = ("category", "categories", "label", "labels", "category_id", "name")


class Truth(NamedTuple):
    """One labelled object. A plan stores it as a list."""

    bbox: list[float]
    """Its left, top, width and height."""
    category: str
    is_crowd: bool


class BoxLister(SampleLister):
    _boxes = _tiny_boxes = 0

    @property
    def _args(self) -> DetectionArgs:
        args: DetectionArgs = self.params.parsed_task_args()
        return args

    def header(self) -> list[Column]:
        """Ask for an `image_id`, which has a JSON file read as COCO's. A table need not have one."""
        image, *others = super().header()
        return [Column(image.param, image.given, (*image.usual_names, "image_id")), *others]

    def find_columns(self, source: Source) -> dict[str, int]:
        found = super().find_columns(source)
        if isinstance(source, Coco):
            if not (self._args.images or source.folder is not None):
                raise BadInput(
                    f"The images of {source.name} are not beside it; give their folder as `task_args.images`"
                )
            found["input"] = source.columns.index("file_name" if self._args.images else "image")
        return found | {name: source.columns.index(name) for name in FACTS if name in source.columns}

    def describe(self, source: Source, positions: Mapping[str, int]) -> None:
        super().describe(source, {role: position for role, position in positions.items() if role in self.roles})
        images = self._args.images
        self._folder = images and f"{self.inputs.pinned(images).rstrip('/')}/"
        self._are_corners = self._args.box_format == "xyxy"

    def sample_of(self, number: int, name: str, cells: dict[str, Any], source: Source) -> Sample:
        if self._folder and isinstance(cells["input"], str):
            cells["input"] = beside(f"{self._folder}_", cells["input"].strip())
        sample = super().sample_of(number, name, cells, source)
        if not self.params.has_labels or sample.label in ("", None):
            return sample
        try:
            return sample._replace(label=[list(self._truth(each)) for each in _objects(parsed(sample.label))])
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
            raise BadInput(
                f"The objects in {name} of {source.name} must each have a `bbox` of four numbers and a `category`"
            ) from None

    def note(self, sample: Sample) -> None:
        for truth in (Truth(*each) for each in sample.label or ()):
            self._labels[truth.category] = None
            self._boxes, self._tiny_boxes = self._boxes + 1, self._tiny_boxes + (max(truth.bbox) <= 1)

    def conclude(self) -> list[str]:
        if self._boxes and self._tiny_boxes == self._boxes:
            raise BadInput("All the data's boxes lie between 0 and 1; give them in pixels")
        return super().conclude()

    def _truth(self, fields: Mapping[str, Any]) -> Truth:
        left, top, width, height = box = list(map(float, _first_of(fields, _BOX_KEYS)))
        if not all(map(math.isfinite, box)) or not isinstance(category := _first_of(fields, _CATEGORY_KEYS), str | int):
            raise ValueError
        if self._are_corners:
            width, height = width - left, height - top
        if isinstance(category, int):
            category = self.contents.class_name(category)
        return Truth([left, top, width, height], category, bool(fields.get("iscrowd")))


def _objects(label: Any) -> Any:
    """Return a list of objects, also where the label has a list for each field."""
    if not isinstance(label, dict):
        return label
    fields = {name: values for name, values in label.items() if name in (*_BOX_KEYS, *_CATEGORY_KEYS, "iscrowd")}
    _first_of(fields, _BOX_KEYS)
    return [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]


def _first_of(fields: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return fields[next((key for key in keys if key in fields), keys[0])]
