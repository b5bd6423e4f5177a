"""The service's settings. Each is a `MUSTER_*` variable, and some are flags of `muster serve` too."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, IPvAnyNetwork, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from muster.errors import MusterError
from muster.home import Home
from muster.wire.redaction import secrets_among, secrets_in
from muster.wire.uris import is_web_url, local_path, scheme_of
from muster_service.store.file_links import FileLinks
from muster_workers.base import logs, outages
from muster_workers.base.confinement import Confinement

_WebAddress = Annotated[str, Field(pattern=r"^https?://[^\s?#]+$")]
_ALLOWED_PATH = re.compile(r"/.*|s3://[^/]+(/[^/]+)*/?|hf://(\*|((datasets|spaces)/)?\w[\w.-]*(/\w[\w.-]*)?/?)")


class StartupError(MusterError):
    """The service cannot start. The message says why."""


def _split(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


class NodeGroup(BaseModel, extra="forbid"):
    """A group of identical nodes that an autoscaler may add."""

    max_nodes: int = Field(ge=0, le=100_000)
    cpus: float = Field(ge=0)
    gpus: int = Field(0, ge=0)
    memory_gb: float = Field(ge=0)
    accelerator_type: str | None = None


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MUSTER_", env_ignore_empty=True, allow_inf_nan=False)

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    home: Path = Field(default_factory=lambda: Home.find().path)
    store: str = ""
    database: SecretStr = SecretStr("")
    ray_address: str | None = None
    cpus: int | None = Field(None, ge=1)
    node_groups: list[NodeGroup] = []
    installation: str | None = None
    dashboard: bool = True
    dashboard_host: str = "127.0.0.1"
    dashboard_url: _WebAddress | None = None
    log_format: logs.Format = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_file: Path | None = None
    token: SecretStr | None = None
    allow_networks: Annotated[list[IPvAnyNetwork], NoDecode, BeforeValidator(_split)] = []
    allow_paths: Annotated[list[str], NoDecode, BeforeValidator(_split)] = []
    public_store_url: _WebAddress | None = None
    public_url: _WebAddress | None = None
    mlflow_uri: SecretStr | None = None
    mlflow_token: SecretStr | None = None
    file_port: int = Field(0, ge=0, le=65535)
    api_replicas: int = Field(1, ge=1)
    warm_idle_s: float = Field(300, ge=0)
    loaded_models_gb: float = Field(4, ge=0)
    node_cache: Path | None = None
    node_cache_gb: float = Field(20, ge=0)
    overtake_s: float = Field(15, ge=0)
    preempt_after_s: float = Field(30, ge=0)
    heartbeat_s: float = Field(0.5, ge=0.1)
    lease_s: float = Field(20, ge=2)
    outage_s: float = Field(outages.DEFAULT_LIMIT_S, gt=0)
    drain_s: float = Field(5, ge=0)
    retention_days: float | None = Field(None, gt=0)

    @field_validator("store")
    @classmethod
    def _folder_or_bucket(cls, store: str) -> str:
        if not store or (scheme_of(store) == "s3" and store[len("s3://") :].partition("/")[0]):
            return store
        if folder := local_path(store):
            return str(folder.expanduser().absolute())
        raise ValueError("must be a folder or s3://bucket/prefix")

    @field_validator("allow_paths")
    @classmethod
    def _are_allowed_paths(cls, paths: list[str]) -> list[str]:
        for path in paths:
            if not _ALLOWED_PATH.fullmatch(path.replace("{owner}", "owner")):
                raise ValueError(f"{path!r} is not an absolute folder, s3://bucket/prefix, hf://ORG or hf://ORG/NAME")
        return paths

    @field_validator("mlflow_uri")
    @classmethod
    def _is_a_server(cls, uri: SecretStr | None) -> SecretStr | None:
        if uri and not is_web_url(uri.get_secret_value()):
            raise ValueError("must be the http(s) URL of a tracking server")
        return uri

    @field_validator("token", "mlflow_token")
    @classmethod
    def _fits_a_header(cls, token: SecretStr | None) -> SecretStr | None:
        text = token.get_secret_value().strip() if token else None
        if text is not None and not (text and text.isascii() and text.isprintable()):
            raise ValueError("must be printable ASCII")
        return SecretStr(text) if text else None

    @model_validator(mode="after")
    def _default_to_home(self) -> Self:
        if self.cpus and self.ray_address:
            raise ValueError("--cpus sizes the embedded Ray, so it cannot go with --ray-address")
        if self.lease_s < 4 * self.heartbeat_s:
            raise ValueError("MUSTER_LEASE_S must be at least four times MUSTER_HEARTBEAT_S")
        self.home = Home.find(self.home).path
        self.store = self.store or str(self.home / "store")
        self.database = self.database or SecretStr(f"sqlite:///{self.home / 'muster.db'}")
        return self

    @property
    def retention_s(self) -> float | None:
        return self.retention_days and self.retention_days * 86_400

    def confinement(self, owner: str) -> Confinement:
        private = [
            str(self.home),
            *([str(self.node_cache)] if self.node_cache else []),
            re.sub(r"(?<=[^:/])/+", "/", self.store),
        ]
        if (database := self.database.get_secret_value()).startswith("sqlite:///"):
            private += [os.path.abspath(database.removeprefix("sqlite:///")) + tail for tail in ("", "-wal")]  # noqa: PTH100
        return Confinement(tuple(path.replace("{owner}", owner) for path in self.allow_paths), tuple(private))


@dataclass(frozen=True)
class Deployment:
    """The configuration that the API's replicas and the scheduler get, wherever Ray runs them."""

    settings: Settings
    token: SecretStr
    cluster_name: str
    """Only one scheduler at a time has this name, so its successor may take over its jobs at once."""
    environment: dict[str, str] = field(repr=False)
    """Variables that these processes and the ranks need, and may not have inherited."""
    file_links: FileLinks | None
    """The signer of download links, if the store is a folder."""
    from_serve_config: bool = False
    """Whether a Serve config started the service, rather than `muster serve`."""

    def secrets(self) -> list[str]:
        """Return the service's own secrets, which a job's log must hide even if the job prints its environment."""
        urls, tokens = (self.settings.database, self.settings.mlflow_uri), (self.token, self.settings.mlflow_token)
        return [
            *(each.get_secret_value() for each in tokens if each),
            *secrets_in([each.get_secret_value() for each in urls if each]),
            *secrets_among(dict(os.environ) | self.environment),
        ]
