"""The requests of a sweep's jobs: what they take from the sweep, the code that they run, and what a pattern matches."""

import json
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from muster._text.settings import swept_text
from muster._text.sorting import natural_order
from muster.wire.base import Params
from muster.wire.kinds.sweep import Cell, SweepParams
from muster.wire.requests import JobRequest, ResourceRequest
from muster_workers.base.code_snapshot import CodeSnapshot

_LONGEST_NAME = 256


def requests_made_by(request: JobRequest[Params]) -> list[JobRequest[Params]]:
    """Return those of a sweep's jobs, where each pattern stands for one. Any other kind makes none."""
    if not isinstance(params := request.params, SweepParams):
        return []
    return [within_sweep(request, cell, own) for cell, own in zip(params.cells(), params.requests, strict=True)]


def within_sweep(sweep: JobRequest[Params], cell: Cell, own: JobRequest[Params]) -> JobRequest[Params]:
    """Give a job a name for its values, and the sweep's labels, priority, `preemptible` and resources."""
    assert isinstance(sweep.params, SweepParams)
    name = ": ".join(filter(None, [own.name or sweep.name, swept_text(cell.values, sweep.params.matrix)]))
    resources = (own.resources or ResourceRequest()).model_dump()
    for field, value in sweep.resources.model_dump(exclude_none=True).items() if sweep.resources else ():
        if cell.values.keys().isdisjoint(["resources", f"resources.{field}"]):
            resources[field] = value
    taken = {
        "name": own.name if "name" in cell.values else name[:_LONGEST_NAME],
        "labels": sweep.labels | own.labels,
        "priority": own.priority if "priority" in cell.request else sweep.priority,
        "preemptible": sweep.preemptible if own.preemptible is None else own.preemptible,
        "resources": ResourceRequest(**resources),
    }
    return own.model_copy(update=taken)


def packed_snapshots(requests: Sequence[JobRequest[Params]], take: Callable[[Params], CodeSnapshot]) -> bytes | None:
    """Take a snapshot of each distinct code, so that a job which is made later still runs what was submitted."""
    distinct = {code_key(each.params): each.params for each in requests if "code" in each.params.uris()}
    packed = {key: b64encode(code).decode() for key, params in distinct.items() if (code := take(params).pack())}
    return json.dumps(packed).encode() if packed else None


def unpacked_snapshots(packed: bytes | None) -> dict[str, bytes]:
    return {key: b64decode(code) for key, code in json.loads(packed or "{}").items()}


def code_key(params: Params) -> str:
    return json.dumps([params.uris().get("code"), *params.entry_files()])


def matching(glob: str, names: Iterable[str]) -> list[str]:
    """Return the files and folders that match as in a shell, where no wildcard stands for a slash."""
    wanted = glob.split("/")
    starts = (parts[: len(wanted)] for name in names if len(parts := name.split("/")) >= len(wanted))
    found = {"/".join(parts) for parts in starts if all(map(fnmatchcase, parts, wanted))}
    return sorted(found, key=lambda name: (natural_order(name), name))
