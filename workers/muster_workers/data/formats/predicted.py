"""Reads the shards that `predict` made, which `job://ID` stands for."""

from muster.wire.kinds.predict import SHARD_NAME
from muster.wire.uris import job_reference
from muster_workers.data.formats.base import Location, Part
from muster_workers.data.formats.loose_files import Tables
from muster_workers.data.layouts import Layout
from muster_workers.data.splits import chosen_split


def find(location: Location) -> Part | None:
    if not (reference := job_reference(location.uri)) or reference[1]:
        return None
    if not (shards := {name: file for name, file in (location.files or {}).items() if SHARD_NAME.fullmatch(name)}):
        return None
    chosen_split((), location.split, location.uri)
    return Tables(location.uri, Layout(shards, {}))
