"""Reads a file that is one JSON object, as SQuAD's and COCO's are."""

import json
from contextlib import suppress
from typing import Any

from muster_workers.base.failures import BadInput, blame
from muster_workers.data.text import TextFile

MOST_CHARACTERS = 2**29


def _without_outlines(fields: dict[str, Any]) -> dict[str, Any]:
    fields.pop("segmentation", None)  # They take most of COCO's files, and no task reads them.
    return fields


_DECODER = json.JSONDecoder(strict=False, object_hook=_without_outlines)


def first_object(file: TextFile) -> dict[str, Any]:
    """Return the object that the file starts with, or an empty one. JSON Lines are not read to their end."""
    pieces = file.pieces()
    read = [next((text for piece in pieces if (text := piece.lstrip())), "")]
    if not read[0].startswith("{"):
        return {}
    with suppress(ValueError, RecursionError):
        found, end = _DECODER.raw_decode(read[0])
        return {} if read[0][end:].strip() else dict(found)
    length = len(read[0])
    for piece in pieces:
        read.append(piece)
        if (length := length + len(piece)) > MOST_CHARACTERS:
            raise BadInput(f"{file.name} is over the limit of {MOST_CHARACTERS:,} characters for one JSON object")
    with blame(BadInput, f"{file.name} is not JSON"):
        return dict(_DECODER.raw_decode("".join(read))[0])
