"""Lists an S3 prefix or a Hugging Face repository, as a substitute for a manifest."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import islice

import pyarrow as pa

from muster.wire.kinds.download import DownloadParams
from muster.wire.uris import scheme_of
from muster_workers.base.failures import BadInput, blame
from muster_workers.base.iterators import batched
from muster_workers.data.folders import expanded, is_data, suffix_of
from muster_workers.data.formats.registry import MANIFEST_SUFFIXES
from muster_workers.data.inputs import Inputs
from muster_workers.data.parquet import table_of
from muster_workers.data.schemes.s3 import objects_under
from muster_workers.kinds.download.outcomes import FAULT
from muster_workers.kinds.download.planning.manifest import Manifest

_PAGE = 1000
_SPARK_PART = re.compile(r"(^|/)part-[\w-]+(\.gz)?$")

_Entry = tuple[str, str, int | None, str | None]
"""A file's URL, path, size, and ETag or hash."""


def is_prefix_of_files(uri: str, params: DownloadParams, inputs: Inputs) -> bool:
    """Return whether the URI is an S3 prefix of files to fetch, not of manifests. Its first 1,000 names decide."""
    if scheme_of(uri) != "s3" or expanded(uri) != [uri]:
        return False
    if params.patterns or (files := inputs.list_folder(uri)) is None:
        return bool(params.patterns)
    paths = (file.path for file in islice(files, _PAGE) if is_data(file.path))
    suffixes = Counter(".txt" if _SPARK_PART.search(path) else suffix_of(path) for path in paths)
    of_manifests = [suffixes[suffix] for suffix in MANIFEST_SUFFIXES]
    return sum(of_manifests) < suffixes.total() and max(of_manifests) <= suffixes.total() / 2


def list_prefix(uri: str, params: DownloadParams, inputs: Inputs) -> Manifest:
    inputs.check(uri)
    entries = (
        (file.uri, file.path, file.size, file.version.partition(" ")[2].strip('"'))
        for file in objects_under(inputs, uri)
    )
    listing = _listing(entries, "etag", uri, params)
    if not params.patterns:
        listing.warnings.append(f"Fetched the objects under {uri} themselves, since they are not mostly lists of URLs")
    return listing


def list_repository(uri: str, params: DownloadParams, commit: str | None, inputs: Inputs) -> Manifest:
    import huggingface_hub as hub  # slow to import

    from muster_workers.hub.files import hub_errors_explained
    from muster_workers.hub.guard import guard_hub_for, hub_guard

    with blame(BadInput, f"Write {uri:.200} like hf://ORG/NAME or hf://datasets/ORG/NAME"):
        repo = hub.parse_hf_uri(uri.rstrip("/"))
    if repo.type not in ("model", "dataset", "space"):
        raise BadInput(f"{uri} is not a model, a dataset or a space")
    if params.revision and repo.revision not in (None, params.revision):
        raise BadInput(f"{uri} names another revision than `revision` does")
    api, revision, folder = hub.HfApi(), params.revision or repo.revision, repo.path_in_repo
    guard_hub_for(inputs)
    with hub_errors_explained(repo.id, revision, repo.type):
        hub_guard().check(repo.id, repo.type)
        commit = commit or api.repo_info(repo.id, revision=revision, repo_type=repo.type).sha
        tree = api.list_repo_tree(repo.id, recursive=True, revision=commit, repo_type=repo.type)
        entries = sorted(
            (
                hub.hf_hub_url(repo.id, file.path, repo_type=repo.type, revision=commit),
                file.path,
                file.size,
                file.lfs.sha256 if file.lfs else None,
            )
            for file in tree
            if isinstance(file, hub.RepoFile) and (not folder or f"{file.path}/".startswith(f"{folder}/"))
        )
    listing = _listing(entries, "sha256", uri, params)
    listing.revision = commit
    return listing


def hub_access() -> tuple[str, dict[str, str]]:
    """Return the endpoint of the operator's hub, and the headers that it needs."""
    import huggingface_hub as hub

    token = hub.get_token()
    return hub.HfApi().endpoint, {"Authorization": f"Bearer {token}"} if token else {}


def _listing(entries: Iterable[_Entry], version_column: str, uri: str, params: DownloadParams) -> Manifest:
    text = pa.string()
    schema = pa.schema({"url": text, "path": text, "size": pa.int64(), version_column: text, FAULT: text})
    rows = ((*entry, None) for entry in _matching(entries, params.patterns or ["*"], uri))
    return Manifest((table_of(page, schema) for page in batched(rows, _PAGE)), schema.remove(len(schema) - 1))


def _matching(entries: Iterable[_Entry], patterns: list[str], uri: str) -> Iterator[_Entry]:
    """Yield the entries whose paths match a pattern. A pattern that ends in a slash is a folder."""
    globs, example, found = [each + "*" * each.endswith("/") for each in patterns], "", False
    for entry in entries:
        example = entry[1]
        if any(fnmatchcase(entry[1], glob) for glob in globs):
            found = True
            yield entry
    if not found:
        raise BadInput(
            f"None of the files of {uri} (such as {example}) matches {patterns}" if example else f"{uri} has no files"
        )
