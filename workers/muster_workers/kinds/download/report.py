"""A download's report: what the dataset holds, what was left out, and what failed where."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

from muster.wire.kinds.download import DownloadResult
from muster.wire.uris import IMAGE_SUFFIXES
from muster_workers.base.blocks import Bars, Block, Figures, Picture, Pictures, Table, warnings
from muster_workers.base.numbers import exact, short
from muster_workers.data import shards
from muster_workers.data.images import thumbnails
from muster_workers.data.images.decoding import EncodedImage
from muster_workers.kinds.download.census import BYTE_EDGES, SIDE_EDGES, Census, Example
from muster_workers.kinds.download.publishing import Totals
from muster_workers.kinds.download.shard_store import ShardStore

_MOST_HOSTS = 20
_MOST_LABELS = 20
_MOST_PICTURE_BYTES = 2**24
_MOST_PIXELS = 2**25


def report(
    result: DownloadResult, totals: Totals, census: Census, store: ShardStore, seconds: float | None
) -> Iterator[Block]:
    """Yield the blocks. `seconds` is how long the files took to fetch, if this attempt fetched them all."""
    figures = {"Stored": f"{result.succeeded:,} of {result.rows:,}"}
    figures |= {"Filtered": exact(result.filtered)} if result.filtered else {}
    figures |= {"Failed": exact(result.failed)} | ({"Not tried": exact(result.not_tried)} if result.not_tried else {})
    figures |= {"Size": short(result.bytes, "bytes"), "Shards": exact(result.shards)}
    figures |= {"Throughput": f"{short(result.bytes / seconds, 'bytes')}/s"} if seconds else {}
    yield Figures("", figures)
    yield warnings(result.warnings)
    yield Bars("Errors by class", [*result.errors.items()], ["Class", "Rows"], totals=[result.failed])
    yield _by_host(result, totals)
    yield Table("An example of each", [(name, totals.examples[name]) for name in result.errors], ["Class", "Message"])
    yield Bars("Filtered by reason", [*result.filtered_by.items()], ["Reason", "Rows"], totals=[result.rows])
    samples = (_picture(each, store, _label_of(each)) for each in census.samples.values())
    yield Pictures("Samples", list(filter(None, samples)))
    yield from _repeats(census, store)
    yield _histogram("File sizes", census.sizes, BYTE_EDGES, lambda size: short(size, "bytes"))
    yield _histogram("Shorter sides in pixels, before any resizing", census.sides, SIDE_EDGES, exact)
    if census.has_classes:
        yield _labels(census)


def _by_host(result: DownloadResult, totals: Totals) -> Bars:
    rows = [
        (f"{host} ({', '.join(name for name, _ in errors.most_common(3))})", errors.total())
        for host, errors in totals.worst_hosts(_MOST_HOSTS)
    ]
    is_exact = sum(errors.total() for errors in totals.failing_hosts.values()) == result.failed
    note = "" if is_exact else "These are least counts, since each shard keeps only its worst hosts."
    return Bars("Errors by host", rows, ["Host", "Rows"], totals=[result.failed], note=note)


def _repeats(census: Census, store: ShardStore) -> Iterator[Block]:
    rows = [(count, first.record["key"], f"{first.record['url']:.200}") for count, first in census.repeats]
    yield Table("The most repeated contents", rows, ["Rows", "First row", "Its URL"])
    pictures = (_picture(first, store, [f"In {count:,} rows"]) for count, first in census.repeats)
    yield Pictures("Those that are images", list(filter(None, pictures)))


def _histogram(title: str, counts: Counter[int], edges: Sequence[int], written: Callable[[int], str]) -> Bars:
    names = [f"{written(low)} to under {written(high)}" for low, high in pairwise(edges)]
    names = [f"Under {written(edges[1])}", *names[1:], f"{written(edges[-1])} or more"]
    first, last = min(counts, default=0), max(counts, default=-1)
    rows = [(name, counts[edge]) for name, edge in zip(names, edges, strict=True) if first <= edge <= last]
    return Bars(title, rows, ["Range", "Files"], totals=[counts.total()])


def _labels(census: Census) -> Bars:
    ranked = sorted(census.labels.items(), key=lambda each: (-each[1], each[0]))
    rows, note = [(label or "(none)", count) for label, count in ranked[:_MOST_LABELS]], ""
    if len(ranked) > _MOST_LABELS:
        note = f"These are the commonest of {len(ranked):,} labels. The rarest is on {ranked[-1][1]:,} file(s)."
    return Bars("Labels", rows, [census.label_column or "", "Files"], totals=[census.labels.total()], note=note)


def _label_of(example: Example) -> list[str]:
    return [] if (label := example.record.get("label")) is None else [f"{label!s:.60}"]


def _picture(example: Example, store: ShardStore, captions: list[str]) -> Picture | None:
    record = example.record
    is_image = record["status"] == shards.SUCCESS and record["payload_name"].lower().endswith(IMAGE_SUFFIXES)
    if is_image and record["payload_bytes"] <= _MOST_PICTURE_BYTES:
        data = store.files_of(example.shard, example.artifacts).read_file(example.position, record)
        with suppress(Exception):  # Pillow raises all sorts on damaged files
            if math.prod((encoded := EncodedImage(data)).size) <= _MOST_PIXELS:
                small = thumbnails.thumbnail(encoded.decode(least_side=thumbnails.SIDE))
                sizes = f"{encoded.size[0]} x {encoded.size[1]}, {short(len(data), 'bytes')}"
                return Picture(small, [*captions, record["payload_name"], sizes])
    return None
