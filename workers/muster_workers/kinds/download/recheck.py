"""Checks the rows that the first release stored before a job keeps them. It took some wrong files for successes."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from muster.wire.kinds.download import DownloadParams
from muster_workers.kinds.download.images import process_image
from muster_workers.kinds.download.outcomes import Outcome, Payload, Row
from muster_workers.kinds.download.rows import may_be_wrong_file
from muster_workers.net.content import (
    COMPRESSED_SUFFIXES,
    GZIP_MAGIC,
    HEAD_BYTES,
    check_content,
    first_known,
    name_in,
    suffix_of,
)
from muster_workers.net.errors import FetchError

Corrections = dict[int, Row | None]
"""By a row's position: its image's right sizes, or None if the row must be fetched again."""

RESIZED_WARNING = (
    "This job kept images that an earlier version of Muster resized, which cannot be checked. That version turned some "
    "deep pixels white, and recorded original_width and original_height before turning an image upright. To fetch them "
    "again, submit the job anew, not as a retry."
)

_MAY_BE_DEEP = ("pfm", "pgm", "pnm", "tif", "tiff")


def corrections_of(
    outcomes: Mapping[int, Outcome], rows: list[Row], params: DownloadParams, *, is_listing: bool
) -> Corrections:
    """Return what is wrong with the stored rows. This consumes the payloads of `outcomes`."""
    corrections: Corrections = {}
    for position, outcome in outcomes.items():
        if not isinstance(outcome, Payload):
            continue
        if params.resize:
            if suffix_of(name_in(rows[position]["url"])) in _MAY_BE_DEEP:
                corrections[position] = None
        elif params.wants_images:
            with suppress(FetchError):
                if (columns := process_image(b"".join(outcome.chunks()), None).columns) != outcome.image_columns:
                    corrections[position] = columns
        elif is_wrong_file(rows[position], outcome, is_listing=is_listing):
            corrections[position] = None
    return corrections


def corrected(outcomes: Mapping[int, Outcome], corrections: Corrections) -> dict[int, Outcome]:
    """Return the outcomes with their sizes put right, and without the rows that must be fetched again."""
    kept = dict(outcomes)
    for position, columns in corrections.items():
        if isinstance(payload := kept.pop(position), Payload) and columns:
            kept[position] = replace(payload, image_columns=columns)
    return kept


def is_wrong_file(row: Row, payload: Payload, *, is_listing: bool) -> bool:
    """Tell whether the stored file is a page in place of what was asked for, or was unpacked under its `.gz` name."""
    name = first_known([name_in(row["url"])])
    if not (name and may_be_wrong_file(row, payload.size, is_listing=is_listing)):
        return False
    head = b""
    for chunk in payload.chunks():
        if len(head := head + chunk[: HEAD_BYTES - len(head)]) == HEAD_BYTES:
            break
    try:
        check_content(name, head, "")
    except FetchError:
        return True
    return COMPRESSED_SUFFIXES.get(suffix_of(name)) == "gzip" and not head.startswith(GZIP_MAGIC)
