"""What a shard records about its rows: the Parquet columns, the statistics, and the counts for the result."""

import json
import re
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import pyarrow as pa

from muster.wire.base import added_field
from muster.wire.redaction import redact_uri
from muster_workers.data import shards
from muster_workers.interfaces.commits import Partial
from muster_workers.kinds.download.images import NOT_IMAGE
from muster_workers.kinds.download.outcomes import Filtered, Large, Outcome, Payload, Row
from muster_workers.net.errors import NOT_TRIED

DEFERRED = "large"
"""The status of a large file's row, in a draft."""

_HOST = re.compile(r"\s*\w+://(?:[^/?#]*@)?([^/?#\s]{1,255})")
_MOST_HOSTS = 50


class ShardCounts(Partial):
    rows: int
    bytes: int
    errors: dict[str, int]
    examples: dict[str, str]
    """A message for each error class."""
    failing_hosts: dict[str, dict[str, int]]
    """The errors by class of the hosts that have the most."""
    large: dict[int, int]
    """The size of each deferred large file, by its row's position. While there are any, the shard is a draft."""
    filtered_by: dict[str, int] = added_field({})
    is_checked: bool = False
    """False if the first release stored any of its files. `recheck.py` says what may then be wrong."""

    @property
    def not_tried(self) -> int:
        return self.errors.get(NOT_TRIED, 0)

    @property
    def failed(self) -> int:
        return sum(self.errors.values()) - self.not_tried

    @property
    def filtered(self) -> int:
        return sum(self.filtered_by.values())

    @property
    def succeeded(self) -> int:
        return self.rows - sum(self.errors.values()) - self.filtered - len(self.large)


def record_of(row: Row, key: str, outcome: Outcome, own_columns: Mapping[str, pa.DataType]) -> Row:
    record = row | dict.fromkeys(own_columns) | {"key": key}
    if isinstance(outcome, Payload):
        record.update(outcome.image_columns, status=shards.SUCCESS, sha256=outcome.sha256)
        record.update(payload_name=row.get("payload_name"), payload_bytes=outcome.size)
    elif isinstance(outcome, Large):
        record.update(status=DEFERRED, payload_bytes=outcome.size)
    elif isinstance(outcome, Filtered):
        record.update(
            outcome.columns, status=shards.FILTERED, error_class=outcome.reason, error_message=outcome.message
        )
    else:
        status = shards.FAILED_TO_RESIZE if outcome.error_class == NOT_IMAGE else shards.FAILED_TO_DOWNLOAD
        message = outcome.message.encode(errors="replace").decode()
        record.update(status=status, error_class=outcome.error_class, error_message=message)
    return record


def image_columns_of(record: Row) -> Row:
    return {name: record[name] for name in (*shards.IMAGE_COLUMNS, shards.ORIGINAL_SHA256) if name in record}


def filtered_of(record: Row) -> Filtered:
    kept = {name: record[name] for name in ("sha256", shards.DUPLICATE_OF) if name in record} | image_columns_of(record)
    columns = {name: cell for name, cell in kept.items() if cell is not None}
    return Filtered(record["error_class"], record["error_message"], columns)


def table_of_records(rows: pa.Table, records: Sequence[Row], own_columns: Mapping[str, pa.DataType]) -> pa.Table:
    carried = {name: rows[name] for name in rows.column_names if name not in own_columns}
    return pa.table(
        carried | {name: pa.array([each[name] for each in records], type) for name, type in own_columns.items()}
    )


def counts_of(records: Sequence[Row], *, is_checked: bool) -> ShardCounts:
    failed = [record for record in records if record["error_class"] and record["status"] != shards.FILTERED]
    return ShardCounts(
        rows=len(records),
        bytes=sum(record["payload_bytes"] for record in records if record["status"] == shards.SUCCESS),
        errors=Counter(record["error_class"] for record in failed),
        examples={each["error_class"]: _example(each) for each in reversed(failed)},
        failing_hosts=_by_host(failed),
        large={position: each["payload_bytes"] for position, each in enumerate(records) if each["status"] == DEFERRED},
        filtered_by=Counter(record["error_class"] for record in records if record["status"] == shards.FILTERED),
        is_checked=is_checked,
    )


def _by_host(failed: Sequence[Row]) -> dict[str, dict[str, int]]:
    hosts = defaultdict[str, Counter[str]](Counter)
    for record in failed:
        if record["error_class"] != NOT_TRIED:
            host = _HOST.match(redact_uri(record["url"]))
            hosts[host[1].lower() if host else "none"][record["error_class"]] += 1
    return {host: hosts[host] for host in sorted(hosts, key=lambda host: -hosts[host].total())[:_MOST_HOSTS]}


def _example(record: Row) -> str:
    return f"{record['error_message']} ({redact_uri(record['url']):.200})".removesuffix(" ()")


def statistics_of(counts: ShardCounts, started: float) -> bytes:
    ended, not_images = time.time(), counts.errors.get(NOT_IMAGE, 0)
    statistics = {
        "format_version": 1,
        "count": counts.rows,
        "successes": counts.succeeded,
        "failed_to_download": counts.rows - counts.succeeded - counts.filtered - not_images,
        "failed_to_resize": not_images,
        "filtered": counts.filtered,
        "duration": ended - started,
        "start_time": started,
        "end_time": ended,
        "status_dict": {shards.SUCCESS: counts.succeeded} | counts.errors | counts.filtered_by,
    }
    return json.dumps(statistics, indent=2).encode()
