"""Which paths and S3 objects a job may touch."""

import os
from dataclasses import dataclass
from pathlib import Path

from muster.wire.uris import local_path, scheme_of
from muster_workers.failures import BadInput


class OutOfBounds(BadInput):
    """Its message is the same whether or not the path exists."""


@dataclass(frozen=True)
class Confinement:
    allowed: tuple[str, ...]
    """Absolute folders and `s3://bucket/prefix`es."""
    private: tuple[str, ...] = ()
    """Closed even where they lie under an allowed one: the service's home and store."""

    def check(self, uri: str) -> None:
        """Other schemes have their own rules: the address guard, and the owner of a job or an upload."""
        if local_path(uri) is None and scheme_of(uri) != "s3":
            return
        steps = _steps(uri)
        if not steps or _is_under_any(steps, self.private) or not _is_under_any(steps, self.allowed):
            raise OutOfBounds(
                f"{uri:.300} is, or leads, outside the places that this token may use "
                f"(MUSTER_ALLOW_PATHS: {', '.join(self.allowed) or 'none'}); upload the file instead"
            )

    def check_tree(self, folder: Path) -> None:
        """For a folder that a library will read by itself, following whatever links it holds."""
        pending, seen = [folder], set()
        while pending:
            self.check(str(path := pending.pop()))
            if path.is_dir() and path.resolve() not in seen:
                seen.add(path.resolve())
                pending += path.iterdir()


def _steps(uri: str) -> tuple[str, ...]:
    """Where the URI really leads, from the root down. Empty if that cannot be told."""
    if (path := local_path(uri)) is not None:
        return Path(os.path.realpath(path)).parts if "\0" not in str(path) else ()
    steps = uri.partition("://")[2].removesuffix("/").split("/")
    # Amazon takes `..` and `//` literally, but other servers and their proxies resolve them.
    unclear = any(part in ("", ".", "..") for step in steps for part in step.split("\\"))
    return () if unclear else ("s3:", *steps)


def _is_under_any(steps: tuple[str, ...], roots: tuple[str, ...]) -> bool:
    return any(root and steps[: len(root)] == root for root in map(_steps, roots))
