"""A sample of an evaluation, and the conversions of its cells that tasks share."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from PIL import Image

from muster_workers.data.cell_refs import Unreadable
from muster_workers.data.images.decoding import decode_image
from muster_workers.models.capabilities import WHOLE, Part

_SURROGATE = re.compile("[\ud800-\udfff]")


class Sample(NamedTuple):
    """While it is listed, a bulky cell is only a `CellRef`. By the time a task prepares it, all have been read."""

    number: int
    """Its place in the data."""
    name: str
    """What a person finds it by, such as its line."""
    label: Any
    """A text if the role holds a `class`, and otherwise any value. It is empty for a task without labels."""
    cells: dict[str, Any]
    """The other columns, by role."""
    part: Part = WHOLE
    kept: Mapping[str, Any] = {}
    """The columns that are only copied into the predictions, by name. A `CellRef` stays one."""


def content_hash(label: Any, cells: dict[str, Any]) -> int:
    """Hash a sample's label and content, whatever kind of file held them."""

    def plain(cell: object) -> str:
        return hashlib.sha256(cell).hexdigest() if isinstance(cell, bytes) else repr(cell)

    text = json.dumps([label, cells], default=plain, sort_keys=True)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little", signed=True)


def as_image(cell: Any, *, upright: bool = True) -> Image.Image:
    """Decode a cell that holds an image's bytes or a `data:` URI. Raises `Unreadable`."""
    return decode_image(as_bytes(cell), upright=upright)


def as_bytes(cell: Any) -> bytes:
    """Return the file in a cell that holds its bytes or a `data:` URI. Raises `Unreadable`."""
    if isinstance(cell, str) and cell.startswith("data:"):
        try:
            cell = base64.b64decode(cell.partition(",")[2])
        except ValueError:
            raise Unreadable("its data: URI is not base64") from None
    if not isinstance(cell, bytes):
        raise Unreadable("it names no file")
    return cell


def as_text(cell: Any) -> str:
    """Return a cell that holds a text or a number as text. Raises `Unreadable`."""
    if not isinstance(cell, str | int | float) or cell != cell:  # pandas writes NaN for none
        raise Unreadable("it has no text")
    if _SURROGATE.search(text := str(cell)):  # JSON can spell one, and no tokenizer takes it
        raise Unreadable("its text holds half of a surrogate pair")
    return text.removeprefix("\ufeff")
