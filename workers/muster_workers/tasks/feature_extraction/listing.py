"""Tells from the first rows whether the input is a column of texts or of images."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from muster.wire.base import Document
from muster.wire.tasks.feature_extraction import IMAGE_COLUMNS
from muster.wire.uris import IMAGE_SUFFIXES
from muster_workers.base.failures import BadInput
from muster_workers.data.cell_refs import CellRef
from muster_workers.data.formats.delimited import plain_name
from muster_workers.data.records import Source
from muster_workers.interfaces.listing import SampleLister

OF_IMAGES = "of_images"
"""The key under which the plan pins it."""

_ROWS_INSPECTED = 100


class FeatureLister(SampleLister):
    @property
    def document(self) -> Document:
        document: Document = self.params.parsed_task_args().document
        return document

    def describe(self, source: Source, positions: Mapping[str, int]) -> None:
        name = plain_name(source.columns[positions["input"]])
        cells = [each.cells[0] for each in islice(source.records([positions["input"]]), _ROWS_INSPECTED) if each.cells]
        if given := [cell for cell in cells if cell]:
            of_images = 2 * sum(_is_image(cell, name) for cell in given) > len(given)
            if self.contents.pinned.setdefault(OF_IMAGES, of_images) != of_images:
                raise BadInput(f"Of {source.name} and the files before it, some hold texts and some images")
        of_images = self.contents.pinned.get(OF_IMAGES, False)
        if of_images and self.params.task_args.get("prefix"):
            raise BadInput(f"`task_args.prefix` is for texts, but {source.name} holds images")
        self.roles = {"input": self.roles["input"]._replace(holds="image" if of_images else "text")}
        super().describe(source, positions)


def _is_image(cell: Any, column: str) -> bool:
    if isinstance(cell, CellRef):
        return column != "text"
    if isinstance(cell, str):
        path = cell.strip().lower()
        is_link = column in (*IMAGE_COLUMNS, "url") and path.startswith(("http://", "https://", "s3://"))
        return is_link or path.endswith(IMAGE_SUFFIXES) or path.startswith("data:image/")
    return isinstance(cell, dict)
