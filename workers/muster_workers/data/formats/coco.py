"""COCO's JSON as a row for each image, whether or not it has boxes."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from muster_workers.base.failures import BadInput
from muster_workers.data.formats.base import DataFile, FileFormat
from muster_workers.data.inputs import file_name
from muster_workers.data.records import ListedRows
from muster_workers.data.schemes.registry import beside
from muster_workers.data.text import Empty

_SPLIT_IN_NAME = re.compile(r".*?([^_]+)\.json(\.gz)?")


class Coco(ListedRows):
    row_is = "image"
    file_column = "image"
    """Each image's path from the JSON's folder. `file_name` has it as the JSON does."""

    def __init__(self, file: DataFile) -> None:
        try:
            rows = _rows(file.json_object)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            cause = f"an entry lacks {error}" if isinstance(error, KeyError) else error
            raise BadInput(f"Cannot read {file.text.name} as COCO's JSON: {cause}") from None
        if not rows:
            raise Empty(file.text.name)
        self.folder = next(_folders_with(file, rows[0]["file_name"]), None)
        """Where the images are, if that is one of the usual places."""
        paths = ({"image": posixpath.join(self.folder or "", row["file_name"])} for row in rows)
        super().__init__([(f"image {row['image_id']}", path | row) for path, row in zip(paths, rows, strict=True)])


def _rows(document: dict[str, Any]) -> list[dict[str, Any]]:
    names = {each["id"]: each["name"] for each in document.get("categories") or ()}
    rows: dict[Any, dict[str, Any]] = {}
    for image in document["images"]:
        if image["id"] in rows:
            raise ValueError(f"two images have the id {image['id']!r:.80}")
        row = {"file_name": str(image["file_name"]), "image_id": image["id"]}
        rows[image["id"]] = row | {side: image.get(side) for side in ("width", "height")}
        rows[image["id"]] |= {"objects": []} if "annotations" in document else {}
    for box in document.get("annotations") or ():
        for key, known in (("image_id", rows), ("category_id", names)):
            if box[key] not in known:
                raise ValueError(f"the annotation {box.get('id')!r:.80} has the unknown {key} {box[key]!r:.80}")
        own = {"bbox": box["bbox"], "category": str(names[box["category_id"]]), "iscrowd": bool(box.get("iscrowd"))}
        rows[box["image_id"]]["objects"].append(own)
    return list(rows.values())


def _folders_with(file: DataFile, image: str) -> Iterator[str]:
    """Yield the usual folders that hold the image. COCO's own `annotations/instances_val2017.json` has `val2017`."""
    split = found[1] if (found := _SPLIT_IN_NAME.fullmatch(file_name(file.uri))) else "images"
    for folder in ("", "images", "data", split, f"images/{split}", f"../{split}", f"../images/{split}", "../images"):
        with suppress(BadInput, ValueError):
            file.inputs.version(beside(file.uri, posixpath.join(folder, image)))
            yield folder


FORMAT = FileFormat(
    (),
    matches=lambda file: file.is_asked_for("image_id") and isinstance(file.json_object.get("images"), list),
    open=Coco,
)
