"""The files that a job's program has saved, and the artifacts that they make."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath

import sqlalchemy as sa

from muster_service.store import usage
from muster_service.store.attempts import Fence
from muster_service.store.schema import artifacts, jobs, saved_files
from muster_workers.base import channel
from muster_workers.base.iterators import batched
from muster_workers.base.messages import Artifacts
from muster_workers.storage import Stored, layout
from muster_workers.storage.saved import SavedFile

ASIDE = "files/"
"""What goes before a file's name if another artifact has that name."""
PARTIAL = ".partial"

_BY_PRECEDENCE = ("curves", "artifact", "folder", "unsettled")
_IDENTITY = ("origin", "name", "rank", "attempt")
_NAMES_AT_ONCE = 500


def of_job(connection: sa.Connection, job_id: str, *origins: str) -> list[SavedFile]:
    """Return the job's files of these origins, or of all. Each attempt and rank has its last version of a name."""
    query = sa.select(saved_files).join(jobs).where(jobs.c.id == job_id)
    rows = connection.execute(query.where(saved_files.c.origin.in_(origins)) if origins else query).mappings()
    return [SavedFile.model_validate(dict(row)) for row in rows]


def curves_of(connection: sa.Connection, job_id: str) -> Stored | None:
    """Return the table of what the job's ranks have logged, if they have."""
    return next((file.stored for file in of_job(connection, job_id, "curves")), None)


def record(connection: sa.Connection, fence: Fence, job_id: str, files: Sequence[SavedFile]) -> list[str] | None:
    """Add the files, in any order and any number of times, and update the job's artifacts.

    Return the keys of the objects that newer versions have replaced, or None if a later attempt has taken over.
    """
    if not connection.scalar(sa.select(jobs.c.seq).where(fence.is_latest).with_for_update()):
        return None
    before = {_identity(file): file for file in of_job(connection, job_id)}
    after = {_identity(file): file for file in sorted([*before.values(), *files], key=lambda file: file.saved_ns)}
    if changed := [file for identity, file in after.items() if before.get(identity) != file]:
        rows = [{"job": fence.seq, **file.model_dump()} for file in changed]
        same = (saved_files.c[name] == sa.bindparam(name) for name in ("job", *_IDENTITY))
        connection.execute(saved_files.delete().where(*same), rows)
        connection.execute(saved_files.insert(), rows)
        _update_artifacts(connection, fence, job_id, artifacts_from(after.values()))
        usage.count_artifacts(connection, fence.seq)
    return sorted(_keys([*before.values(), *files]) - _keys(after.values()))


def current(files: Iterable[SavedFile]) -> list[tuple[str, SavedFile]]:
    """Return the version of each file that counts, with its name.

    That is the latest attempt's. If the ranks of one attempt saved different files under a name, each rank's counts,
    and goes into a folder of the rank's own.
    """
    by_name = defaultdict[tuple[str, str], list[SavedFile]](list)
    for file in _not_replaced(sorted(files, key=lambda file: (file.attempt, -file.rank))):
        by_name[file.origin, file.name].append(file)
    found = []
    for (_, name), versions in sorted(by_name.items()):
        if _differs_by_rank(versions):
            found += [(f"rank{rank}/{name}", file) for rank, file in {each.rank: each for each in versions}.items()]
        else:
            found.append((name, max(versions, key=lambda file: (file.attempt, file.stored is not None, -file.rank))))
    return [(name, file) for name, file in found if file.stored]


def artifacts_from(files: Iterable[SavedFile]) -> Artifacts:
    """Return the artifacts that the files make. No file is lost to another of the same name."""
    listed = _with_unsettled(current(file for file in files if file.origin in _BY_PRECEDENCE))
    found: Artifacts = {}
    for name, file in sorted(listed, key=lambda each: _BY_PRECEDENCE.index(each[1].origin)):
        assert file.stored is not None
        while (
            name.partition("/")[0] in channel.MUSTERS_ARTIFACTS
            or found.get(name, file.stored).sha256 != file.stored.sha256
        ):
            name = ASIDE + name
        found.setdefault(name, file.stored)
    return found


def _not_replaced(files: Sequence[SavedFile]) -> Iterator[SavedFile]:
    """Leave out the files of a folder that a later attempt saved anew, and the unsettled ones that it has settled."""
    folders = {(file.name, file.rank): file.attempt for file in files if file.name.endswith("/")}
    settled = {file.name: file.attempt for file in files if file.origin == "folder"}
    for file in files:
        if file.origin == "artifact":
            parents = PurePosixPath(file.name).parents if folders else ()
            latest = max((folders.get((f"{parent}/", file.rank), 0) for parent in parents), default=0)
        else:
            latest = settled.get(file.name, 0) if file.origin == "unsettled" else 0
        if file.attempt >= latest:
            yield file


def _with_unsettled(listed: list[tuple[str, SavedFile]]) -> list[tuple[str, SavedFile]]:
    """Let a file that may be half written replace the last whole version, unless it is smaller than that."""
    whole = {name: file for name, file in listed if file.origin == "folder"}
    others = [(name, file) for name, file in listed if file.origin not in ("folder", "unsettled")]
    for name, file in ((name, file) for name, file in listed if file.origin == "unsettled"):
        last = whole.get(name)
        if last and (last.attempt, last.saved_ns) > (file.attempt, file.saved_ns):
            continue
        if last and last.stored and file.stored and file.stored.size < last.stored.size:
            others.append((name + PARTIAL, file))
        else:
            whole[name] = file
    return [*others, *whole.items()]


def _differs_by_rank(versions: Sequence[SavedFile]) -> bool:
    """Return whether several ranks of an attempt saved the name. Equal files in the nodes' folders count as one."""
    savers = defaultdict[int, set[object]](set)
    for file in versions:
        if file.stored:
            savers[file.attempt].add(file.stored.sha256 if file.origin in ("folder", "unsettled") else file.rank)
    return any(len(each) > 1 for each in savers.values())


def _update_artifacts(connection: sa.Connection, fence: Fence, job_id: str, wanted: Artifacts) -> None:
    of_ours = artifacts.c.job == fence.seq, artifacts.c.key.startswith(f"{layout.saved_folder(job_id)}/")
    listed = {row.name: row.key for row in connection.execute(sa.select(artifacts).where(*of_ours))}
    stale = [name for name, key in listed.items() if name not in wanted or wanted[name].key != key]
    for names in batched(stale, _NAMES_AT_ONCE):
        connection.execute(artifacts.delete().where(artifacts.c.job == fence.seq, artifacts.c.name.in_(names)))
    new = {name: stored for name, stored in wanted.items() if listed.get(name) != stored.key}
    if rows := [{"job": fence.seq, "name": name, **stored.model_dump()} for name, stored in new.items()]:
        connection.execute(artifacts.insert(), rows)


def _identity(file: SavedFile) -> tuple[object, ...]:
    return tuple(getattr(file, name) for name in _IDENTITY)


def _keys(files: Iterable[SavedFile]) -> set[str]:
    return {file.stored.key for file in files if file.stored}
