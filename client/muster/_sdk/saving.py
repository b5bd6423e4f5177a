"""Checks that saving a job's artifacts in a folder replaces no file and mixes no two datasets."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from muster.errors import CorruptArtifact, FolderConflict
from muster.wire.jobs import Artifact, JobInfo
from muster.wire.kinds.predict import SHARDS_FOLDER

OF_EVERY_JOB = ("logs.txt", "report.html", "result.json")

_DATASET_NAMES = {
    "download": re.compile(r"\d{5,}(\.tar|\.parquet|_stats\.json)|dataset(-\d{5,})?\.json|files(/.*)?"),
    "predict": re.compile(rf"{SHARDS_FOLDER}(/.*)?"),
}


def check_is_free(folder: Path, *, dataset_of: str | None) -> None:
    """Raise `FolderConflict` if the folder could not take a new job's artifacts, and the dataset of such a kind."""
    taken = next((name for name in OF_EVERY_JOB if os.path.lexists(folder / name)), None)
    if taken := taken or next(_dataset_files(folder, dataset_of), None):
        raise FolderConflict(
            f"{folder} already holds {taken}, and the job's artifacts would replace it or be mixed with it",
            "No job was submitted; give --save a new or empty folder",
        )


def unsaved(job: JobInfo, folder: Path, wanted: Sequence[Artifact], every: Collection[Artifact]) -> list[Artifact]:
    """Return the `wanted` artifacts that the folder lacks, or raise `FolderConflict` if it cannot take them."""

    def conflict(what: str) -> FolderConflict:
        advice = f"To get the artifacts, choose another folder: muster get {job.id} --output FOLDER"
        return FolderConflict(f"{what}, so nothing was saved there", advice)

    for artifact in wanted:
        if Path(artifact.name).is_absolute() or ".." in Path(artifact.name).parts:
            raise CorruptArtifact(f"The artifact name {artifact.name!r} leads out of {folder}")
    if job.kind in _DATASET_NAMES and any(_DATASET_NAMES[job.kind].fullmatch(artifact.name) for artifact in wanted):
        by_name, names = {artifact.name: artifact for artifact in every}, {artifact.name for artifact in wanted}
        for name in _dataset_files(folder, job.kind):
            if name not in names and not (name in by_name and _holds(folder / name, by_name[name])):
                raise conflict(f"{folder} holds {name}, which is not from job {job.id} and would pass for a part of it")
    for parent in {folder / parent for artifact in wanted for parent in Path(artifact.name).parents}:
        if os.path.lexists(parent) and not parent.is_dir():
            raise conflict(f"{parent} is a file, where job {job.id} needs a folder")
    lacking = []
    for artifact in wanted:
        if not os.path.lexists(target := folder / artifact.name):
            lacking.append(artifact)
        elif not _holds(target, artifact):
            raise conflict(f"{target} exists, and is not the {artifact.name} of job {job.id}")
    return lacking


def _dataset_files(folder: Path, kind: str | None) -> Iterator[str]:
    """Yield the names of the folder's files that a reader would take for parts of that kind's dataset."""
    for entry in sorted(folder.iterdir()) if folder.is_dir() else ():
        if kind in _DATASET_NAMES and _DATASET_NAMES[kind].fullmatch(entry.name):
            for path in entry.rglob("*") if entry.is_dir() else [entry]:
                if not (path.is_dir() or path.name.startswith(".")):
                    yield path.relative_to(folder).as_posix()


def _holds(path: Path, artifact: Artifact) -> bool:
    if not path.is_file() or path.stat().st_size != artifact.size:
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == artifact.sha256
