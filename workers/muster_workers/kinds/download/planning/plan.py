"""A download's plan."""

import hashlib
import json
from typing import ClassVar

from muster.wire.base import added_field
from muster.wire.kinds.download import DownloadParams
from muster_workers.interfaces.plans import Plan
from muster_workers.kinds.download.planning.packs import Pack
from muster_workers.kinds.download.planning.url_duplicates import UrlDuplicates

_SHAPING_PARAMS = {"format", "shard_size", "content", "resize", "dedupe", "min_size", "max_aspect_ratio"}


class DownloadPlan(Plan):
    """Each unit is a shard."""

    # The duplicates follow from the rows. What is excluded is decided after the fetch, so a retry keeps its files.
    unhashed: ClassVar[set[str]] = {*Plan.unhashed, "packs", "url_duplicates", "excluded"}

    columns: list[str]
    """The manifest's columns, which each sample carries."""
    is_listing: bool
    revision: str | None
    packs: list[Pack] = added_field([])
    """Where the units' rows are, unless each has an object of its own."""
    url_duplicates: UrlDuplicates = added_field(UrlDuplicates())
    excluded: list[str] = added_field([])
    """The arrays of the excluded files' hashes."""

    def fingerprint(self, params: DownloadParams) -> str:
        """Return a hash that is equal for two jobs that would make the same dataset, wherever their manifests are."""
        shape = params.model_dump(mode="json", include=_SHAPING_PARAMS)
        facts = json.dumps([[unit.rows_sha256 for unit in self.units], shape, *self.excluded], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()
