"""Lists a dataset's shards in its index and among the job's artifacts, a bounded number at a time."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import BaseModel

from muster.wire.kinds.download import DownloadParams
from muster_workers.base.iterators import batched
from muster_workers.data import shards
from muster_workers.interfaces.context import RankContext
from muster_workers.kinds.download.planning.plan import DownloadPlan
from muster_workers.kinds.download.records import ShardCounts
from muster_workers.kinds.download.shard_store import Shard
from muster_workers.net.errors import NOT_TRIED
from muster_workers.storage import Stored

_MOST_HOSTS = 10_000


@dataclass
class Totals:
    """The sum of the shards' counts."""

    shards: int = 0
    succeeded: int = 0
    bytes: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    filtered_by: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    failing_hosts: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    has_unchecked_files: bool = False

    def add(self, counts: ShardCounts) -> None:
        self.shards += 1
        self.succeeded += counts.succeeded
        self.bytes += counts.bytes
        self.errors.update({name: rows for name, rows in counts.errors.items() if name != NOT_TRIED})
        self.filtered_by.update(counts.filtered_by)
        self.examples = counts.examples | self.examples
        self.has_unchecked_files |= bool(counts.succeeded) and not counts.is_checked
        for host, errors in counts.failing_hosts.items():
            self.failing_hosts[host].update(errors)
        if len(self.failing_hosts) > 2 * _MOST_HOSTS:
            self.failing_hosts = defaultdict(Counter, self.worst_hosts(_MOST_HOSTS))

    def worst_hosts(self, most: int) -> list[tuple[str, Counter[str]]]:
        return sorted(self.failing_hosts.items(), key=lambda each: -each[1].total())[:most]


def publish(mine: Mapping[int, Shard], params: DownloadParams, plan: DownloadPlan, context: RankContext) -> Totals:
    """Make all ranks' shards rank 0's artifacts, and return their totals there. Every rank calls this."""
    totals, entries, parts = Totals(), list[shards.ShardEntry](), list[shards.FileEntry]()
    has_parts, leads = len(plan.units) > shards.SHARDS_IN_AN_INDEX, context.group.rank == 0
    for numbers in batched(range(len(plan.units)), shards.SHARDS_IN_AN_INDEX):
        written = context.group.merge({number: mine[number] for number in numbers if number in mine})
        entries = [_entry(number, shard) for number, shard in written.items()]
        for shard in written.values():
            totals.add(shard.partial)
            context.add_artifacts(shard.artifacts)
        if has_parts and leads:
            part = shards.IndexPart(muster_format_version=2, shards=entries)
            parts.append(_save(shards.index_part_name(len(parts)), part, context))
    if leads:
        index = shards.DatasetIndex(
            muster_format_version=2 if has_parts else 1,
            format=params.format,
            fingerprint=plan.fingerprint(params),
            revision=plan.revision,
            columns=plan.columns,
            rows=plan.rows,
            succeeded=totals.succeeded,
            filtered=totals.filtered_by.total(),
            bytes=totals.bytes,
            shards=[] if has_parts else entries,
            parts=parts,
        )
        _save(shards.INDEX, index, context)
    return totals


def _entry(number: int, shard: Shard) -> shards.ShardEntry:
    name, counts = shards.shard_name(number), shard.partial
    files = [
        _file(each, shard.artifacts[each]) for each in (f"{name}.tar", f"{name}.parquet") if each in shard.artifacts
    ]
    return shards.ShardEntry(
        name=name,
        rows=counts.rows,
        succeeded=counts.succeeded,
        filtered=counts.filtered,
        bytes=counts.bytes,
        files=files,
    )


def _save(name: str, content: BaseModel, context: RankContext) -> shards.FileEntry:
    context.save_artifact(name, content.model_dump_json(indent=1).encode())
    return _file(name, context.artifacts[name])


def _file(name: str, stored: Stored) -> shards.FileEntry:
    return shards.FileEntry(name=name, size=stored.size, sha256=stored.sha256)
