"""The folder of a Hugging Face model that is not on the hub."""

import hashlib
import json
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from muster.wire.redaction import redact_uri
from muster.wire.uris import scheme_of, upload_reference
from muster_workers.base.failures import BadInput
from muster_workers.base.hashing import fingerprint
from muster_workers.data.cell_refs import CellRef
from muster_workers.data.folders import files_under
from muster_workers.data.inputs import Inputs


class ModelFolder:
    """Of a folder in S3 or among a job's artifacts, only the files that are asked for come to the node."""

    def __init__(self, uri: str, inputs: Inputs) -> None:
        self.uri = uri.rstrip("/") + "/"  # The slash also makes an uploaded zip open as a folder.
        self.is_remote = scheme_of(uri) in ("job", "s3")
        self._inputs = inputs

    @cached_property
    def names(self) -> list[str]:
        """The paths of its files, down to those of its subfolders."""
        if self.is_remote:
            return [name for name in self._listing if name.count("/") < 2]
        return [str(file.relative_to(self._path)) for depth in ("*", "*/*") for file in self._path.glob(depth)]

    def has(self, name: str) -> bool:
        return name in self._listing if self.is_remote else self._inputs.on_node(self.uri + name).exists()

    def version(self, patterns: list[str], *, with_subfolders: bool) -> str:
        """Return a hash that changes with any of the files that match."""
        if upload := upload_reference(self.uri.rstrip("/")):
            return upload.sha256
        if not self.is_remote:
            return fingerprint(self._path, lambda file: any(map(file.match, patterns)), deep=with_subfolders)
        names = self.names if with_subfolders else self._matching(patterns)
        versions = {name: self._listing[name].version for name in names}
        return hashlib.sha256(json.dumps(versions).encode()).hexdigest()

    def fetch(self, patterns: list[str]) -> Path:
        """Return a folder on this node that has at least the files that match."""
        for name in self._matching(patterns) if self.is_remote else ():
            (link := self._path / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):  # Another rank of the node has made it.
                link.symlink_to(self._inputs.file(self._listing[name].uri))
        return self._path

    def _matching(self, patterns: list[str]) -> list[str]:
        return [
            name
            for name in self._listing
            if name in patterns or ("/" not in name and any(fnmatchcase(name, pattern) for pattern in patterns))
        ]

    @cached_property
    def _listing(self) -> dict[str, CellRef]:
        if not (files := files_under(self._inputs, self.uri)):
            raise BadInput(f"{redact_uri(self.uri)} is not a folder with files")
        return files

    @cached_property
    def _path(self) -> Path:
        if not self.is_remote:
            if not self.has("adapter_config.json"):
                self._inputs.file(f"{self.uri}config.json")
            return self._inputs.file_or_folder(self.uri)
        if not (self.has("config.json") or self.has("adapter_config.json")):
            below = sorted(name.removesuffix("/config.json") for name in self._listing if name.endswith("/config.json"))
            advice = f"; name one of its folders, such as {below[0]}" if below else ""
            raise BadInput(f"{redact_uri(self.uri)} has no config.json{advice}")
        return self._inputs.own_folder(f"model {self.uri}")
