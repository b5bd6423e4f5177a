"""Files from the Hugging Face hub, or from its local cache when the hub cannot be reached."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from muster_workers.base.failures import BadInput, JobFailure, blame
from muster_workers.base.pacing import repeating
from muster_workers.hub.guard import cache_folder, guard_hub_client, hub_guard, require_hub
from muster_workers.hub.outages import raise_if_outage

_FETCHED_ALONE = {"config.json", "model.safetensors.index.json"}
_PROGRESS_EVERY_S = 0.25
_PATIENCE_S = 300  # longer than the client's own timeouts and retries

guard_hub_client()


class NoSuchFile(BadInput):
    pass


def hub_file(repo: str, filename: str, revision: str | None, repo_type: str = "model") -> Path:
    """Return the file's path in the hub's cache, downloading it if needed. Its folder is named after the commit."""
    with hub_errors_explained(repo, revision, repo_type):
        hub_guard().check(repo, repo_type)  # A cached file may be returned without any request, so check it here.
        try:
            file = huggingface_hub.hf_hub_download(repo, filename, revision=revision, repo_type=repo_type)
        except errors.RemoteEntryNotFoundError:
            raise NoSuchFile(f"{repo} has no {filename}") from None
        hub_guard().mark_if_public(repo, repo_type)
        return Path(file)


def hub_file_or_none(repo: str, filename: str, revision: str | None) -> Path | None:
    with suppress(NoSuchFile):
        return hub_file(repo, filename, revision)
    return None


def hub_folder(repo: str, commit: str | None, patterns: list[str]) -> Path:
    """Return a folder that holds those of the repository's top-level files that match the patterns."""
    with hub_errors_explained(repo, commit):
        hub_guard().check(repo)
        fetch = partial(
            huggingface_hub.snapshot_download, repo, revision=commit, allow_patterns=patterns, ignore_patterns="*/*"
        )
        try:
            folder = Path(str(fetch()))
            if {file.name for file in folder.iterdir()} <= _FETCHED_ALONE:
                # If the client could not list the repository, it has silently given what the cache has.
                fetch(dry_run=True)
                fetch()
        except (errors.LocalEntryNotFoundError, errors.DryRunError) as error:
            raise_if_outage(error, repo)  # A model that lacks a file may still load, and give other scores.
            # The node is offline, and another program filled the cache. The loader will name any file that it lacks.
            return hub_file(repo, "config.json", commit).parent
        return folder


@contextmanager
def hub_errors_explained(repo: str, revision: str | None, repo_type: str = "model") -> Iterator[None]:
    with blame(BadInput, f"Cannot get {repo} from the hub"), _showing_progress(repo, repo_type):
        try:
            yield
        except errors.RevisionNotFoundError:
            raise BadInput(f"{repo} has no revision {revision!r}") from None
        except errors.RepositoryNotFoundError:
            raise BadInput(
                f"The hub has no repository {repo!r}, or it is private or gated and the service needs HF_TOKEN"
            ) from None
        except (errors.LocalEntryNotFoundError, errors.RevisionResolutionError, errors.OfflineModeIsEnabled) as error:
            raise_if_outage(error, repo)
            at = f" at revision {revision}" if revision else ""
            raise NoSuchFile(
                f"{repo}{at} is not in the local cache, and the hub is switched off or does not serve it"
            ) from None
        except JobFailure:
            raise
        except Exception as error:
            raise_if_outage(error, repo)
            if isinstance(error, ConnectionError | RuntimeError):  # Xet's transfers fail without a status.
                require_hub(repo, repo_type)
            raise


def _showing_progress(repo: str, repo_type: str) -> AbstractContextManager[None]:
    """Count the block as progress while the repository's files grow, since another process may be fetching them."""
    blobs = cache_folder(repo, repo_type) / "blobs"
    size, grew_at = 0, time.monotonic()

    def beat() -> None:
        nonlocal size, grew_at
        with suppress(OSError):
            if (now := sum(file.stat().st_size for file in blobs.glob("*.incomplete"))) != size:
                size, grew_at = now, time.monotonic()
        if time.monotonic() < grew_at + _PATIENCE_S:
            hub_guard().beat()

    return repeating(beat, _PROGRESS_EVERY_S)
