"""The home folder, through which a client finds the server on its own machine."""

import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def find(cls, path: str | os.PathLike[str] | None = None) -> "Home":
        chosen = path or os.environ.get("MUSTER_HOME") or platformdirs.user_data_dir("muster")
        return cls(Path(chosen).expanduser().absolute())

    @property
    def token_file(self) -> Path:
        return self.path / "token"

    @property
    def url_file(self) -> Path:
        """Written once the server is ready, and removed when it stops."""
        return self.path / "url"

    def token(self) -> str | None:
        return _read(self.token_file)

    def url(self) -> str | None:
        return _read(self.url_file)


def _read(file: Path) -> str | None:
    try:
        return file.read_text().strip() or None
    except OSError:
        return None
