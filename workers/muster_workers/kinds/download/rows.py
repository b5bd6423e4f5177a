"""Fetches a shard's rows, all at once."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from muster.wire import limits
from muster.wire.kinds.download import DownloadParams
from muster_workers.data import shards
from muster_workers.interfaces.context import RankContext
from muster_workers.kinds.download.images import ProcessedImage, process_image
from muster_workers.kinds.download.names import extension_of
from muster_workers.kinds.download.objects import Objects
from muster_workers.kinds.download.outcomes import FAULT, Checksums, Filtered, Large, Outcome, Payload, Row
from muster_workers.kinds.download.spool import Spool, Spooled
from muster_workers.net.content import check_content
from muster_workers.net.errors import FetchError, check_size
from muster_workers.net.fetcher import Fetcher
from muster_workers.net.ranges import fetch_in_ranges
from muster_workers.net.sinks import Sink
from muster_workers.net.transfer import Served

_BEGUN_AT_ONCE = 10_000
_MOST_UNDECODED_BYTES = 2**24


class RowFetcher:
    def __init__(self, params: DownloadParams, context: RankContext, fetcher: Fetcher, *, is_listing: bool) -> None:
        self.fetcher = fetcher
        self._params = params
        self._is_listing = is_listing
        self._meter = context.meter
        self._objects = Objects(context.inputs, params.request_timeout_s)
        self._decoders = ThreadPoolExecutor(torch.get_num_threads(), "images")
        self._undecoded_bytes = 0
        self.holds_files_whole = params.wants_images or params.format == "parquet"
        self._most_bytes = params.max_bytes
        if self.holds_files_whole:
            self._most_bytes = min(params.max_bytes or limits.SAMPLE_BYTES, limits.SAMPLE_BYTES)

    def halt(self) -> None:
        """Stop starting requests. The rows that have not begun end as `not_tried`."""
        self.fetcher.halt()
        self._objects.halt()

    def close(self) -> None:
        self.fetcher.close()
        self._objects.close()
        self._decoders.shutdown(cancel_futures=True)

    def start(
        self,
        rows: Mapping[int, Row],
        spool: Spool,
        on_outcome: Callable[[int, Outcome], None],
        *,
        large_bytes: int | None,
    ) -> Future[None]:
        """Begin to fetch the rows into the spool. The fetcher's thread calls `on_outcome` with each row's key."""
        pending = iter(rows.items())

        async def fetch_some() -> None:
            for position, row in pending:
                sink = Spooled(spool, row, large_bytes, self._meter)
                try:
                    on_outcome(position, await self._fetch(row, sink))
                except (FetchError, Large, Filtered) as outcome:
                    sink.clear()
                    outcome.__context__ = None
                    on_outcome(position, outcome.with_traceback(None))

        async def fetch_each() -> None:
            await asyncio.gather(*(fetch_some() for _ in range(min(len(rows), _BEGUN_AT_ONCE))))

        return self.fetcher.start(fetch_each())

    async def fetch_large(self, row: Row, sink: Sink) -> str:
        """Fetch a large file into the sink, and return its extension."""
        url, has_checksum = row["url"], bool(Checksums(row).expected)
        if _is_s3(url):
            await self._objects.fetch_in_ranges(url, sink, self._most_bytes)
            return extension_of(url, "")
        served = await fetch_in_ranges(self.fetcher, url, sink, self._most_bytes, has_checksum=has_checksum)
        self._check_content(row, served)
        return extension_of(url, served.content_type)

    async def _fetch(self, row: Row, sink: Spooled) -> Payload:
        url, content_type = row["url"], ""
        if row[FAULT]:
            raise FetchError("bad_row", row[FAULT])
        if len(url) > limits.URL_CHARACTERS:
            raise FetchError("bad_url", f"it has over {limits.URL_CHARACTERS:,} characters")
        if self._is_listing:  # so that no request is wasted on a large file
            check_size(row["size"], self._most_bytes)
            await sink.begin(row["size"])
        if _is_s3(url):
            await self._objects.fetch(url, sink, self._most_bytes)
        else:
            served = await self.fetcher.fetch(url, sink, self._most_bytes)
            content_type = served.content_type
            self._check_content(row, served)
        sink.verify()
        if not self._params.wants_images:
            return Payload(sink.size, sink.sha256, extension_of(url, content_type), sink.take)
        picture = await self._processed(sink)
        columns: Row = picture.columns
        if picture.resized is not None:
            columns[shards.ORIGINAL_SHA256] = sink.sha256
            sink.replace_with(picture.resized)
        return Payload(sink.size, sink.sha256, picture.extension, sink.take, columns)

    async def _processed(self, sink: Spooled) -> ProcessedImage:
        wanted = self._params.resize, self._params.min_size, self._params.max_aspect_ratio
        self._add_undecoded(sink.size)
        try:
            return await asyncio.wrap_future(
                self._decoders.submit(lambda: process_image(b"".join(sink.chunks()), *wanted))
            )
        finally:
            self._add_undecoded(-sink.size)

    def _add_undecoded(self, size: int) -> None:
        """Make the network wait for the decoders, or a fast one would fill the spool with originals."""
        self._undecoded_bytes += size
        self.fetcher.set_paused(self._undecoded_bytes > _MOST_UNDECODED_BYTES)

    def _check_content(self, row: Row, served: Served) -> None:
        try:
            check_content(served.name, served.head, served.content_type)
        except FetchError:
            # For an image, the decoder decides instead.
            if may_be_wrong_file(row, served.size, is_listing=self._is_listing) and not self._params.wants_images:
                raise


def may_be_wrong_file(row: Row, size: int | None, *, is_listing: bool) -> bool:
    """Tell whether nothing vouches for a row's file: no listed size, no object store and no checksum."""
    return not ((is_listing and size == row["size"]) or _is_s3(row["url"]) or Checksums(row).expected)


def _is_s3(url: str) -> bool:
    return url[:5].lower() == "s3://"
