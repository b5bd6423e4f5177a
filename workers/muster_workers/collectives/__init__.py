"""The torch process group that a job's ranks form."""

from muster_workers.collectives.group import Group, host_store, join_store

__all__ = ["Group", "host_store", "join_store"]
