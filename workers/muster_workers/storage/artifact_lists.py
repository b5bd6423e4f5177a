"""Lists of artifacts in the store. By these a job publishes more than one message or one transaction should hold."""

from pydantic import TypeAdapter

from muster_workers.base.messages import Artifacts, Stored
from muster_workers.storage.base import Storage

ARTIFACTS_IN_A_LIST = 10_000

_LIST = TypeAdapter(Artifacts)


def write_list(storage: Storage, key: str, artifacts: Artifacts) -> Stored:
    return storage.put(key, _LIST.dump_json(artifacts))


def read_list(storage: Storage, stored: Stored) -> Artifacts:
    return _LIST.validate_json(b"".join(storage.verified_stream(stored)))
