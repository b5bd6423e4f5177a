"""What `muster serve` checks and prepares before it starts Ray, so that a mistake shows at once."""

import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import filelock
from alembic.util import CommandError
from pydantic import ValidationError
from sqlalchemy.exc import SQLAlchemyError

from muster.home import Home
from muster.wire.problems import explain
from muster_service.settings import Settings, StartupError
from muster_service.store.database import Database
from muster_workers.storage import open_storage


def read_settings(flags: dict[str, Any]) -> Settings:
    try:
        return Settings(**flags)
    except ValidationError as error:
        lines = []
        for each in explain(error.errors(), None):
            name = each.field.partition(".")[0]
            source = f"--{name.replace('_', '-')}" if name in flags else f"MUSTER_{name.upper()}"
            lines.append(f"{source}: {each.message}" if name in Settings.model_fields else each.message)
        raise StartupError("\n".join(lines)) from None


@contextmanager
def sole_use_of(home: Home) -> Iterator[None]:
    home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(home.path / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise StartupError(f"Muster already runs from {home.path}; stop it, or choose another --home") from None
    with lock:
        home.url_file.unlink(missing_ok=True)
        try:
            yield
        finally:
            home.url_file.unlink(missing_ok=True)


def free_port(host: str, port: int) -> int:
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
        raise StartupError(f"Cannot listen on {host}:{port}: {reason}; choose another --host or --port") from None


def migrate(settings: Settings) -> None:
    try:
        with closing(Database(settings.database.get_secret_value())) as database:
            database.migrate()
    except CommandError as error:
        raise StartupError(f"The database was written by a newer Muster; upgrade this one ({error})") from None
    except (ValueError, SQLAlchemyError) as error:
        raise StartupError(f"Cannot use the database: {getattr(error, 'orig', None) or error}") from None


def probe_store(settings: Settings) -> None:
    storage, folder, content = (
        open_storage(settings.store),
        f"probe-{secrets.token_hex(8)}",
        secrets.token_bytes(64),
    )
    storage.put(f"{folder}/probe", content)
    returned = storage.get(f"{folder}/probe")
    storage.delete_folder(folder)
    if returned != content:
        raise StartupError(f"The store {settings.store} gave back other bytes than were written to it")
