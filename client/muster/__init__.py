"""The Muster SDK: submit jobs, wait for them, and fetch what they made."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from muster.errors import (
    BadRequest,
    Conflict,
    CorruptArtifact,
    FolderConflict,
    Forbidden,
    JobCancelled,
    JobFailed,
    MusterError,
    NotFound,
    OverCap,
    RequestError,
    Unauthorized,
    Unavailable,
    WaitTimeout,
)

if TYPE_CHECKING:
    from muster._sdk.async_client import AsyncClient, AsyncJob
    from muster._sdk.client import Client
    from muster._sdk.job import Job
    from muster._sdk.local import local
    from muster.wire.cluster import ClusterInfo
    from muster.wire.comparisons import Comparison, Verdict
    from muster.wire.jobs import (
        Artifact,
        Checkpoint,
        Deletion,
        ErrorCode,
        JobError,
        JobInfo,
        Progress,
        Resources,
        State,
    )
    from muster.wire.kinds.analyze import AnalyzeResult
    from muster.wire.kinds.check import CheckResult
    from muster.wire.kinds.download import DownloadResult
    from muster.wire.kinds.evaluate import EvaluateResult
    from muster.wire.kinds.gate import GateResult
    from muster.wire.kinds.netcheck import NetcheckResult
    from muster.wire.kinds.predict import PredictResult
    from muster.wire.kinds.run import RunResult
    from muster.wire.kinds.sweep import SweepResult
    from muster.wire.leaderboard import LeaderboardTable
    from muster.wire.samples import ScoredSample
    from muster.wire.usage import Usage

# Imported on first use, so that neither `muster --help` nor a rank pays for httpx and every kind's types.
_NAMES_BY_MODULE = {
    "_sdk.async_client": ["AsyncClient", "AsyncJob"],
    "_sdk.client": ["Client"],
    "_sdk.job": ["Job"],
    "_sdk.local": ["local"],
    "wire.kinds.analyze": ["AnalyzeResult"],
    "wire.kinds.check": ["CheckResult"],
    "wire.cluster": ["ClusterInfo"],
    "wire.comparisons": ["Comparison", "Verdict"],
    "wire.kinds.download": ["DownloadResult"],
    "wire.kinds.evaluate": ["EvaluateResult"],
    "wire.kinds.gate": ["GateResult"],
    "wire.jobs": [
        "Artifact",
        "Checkpoint",
        "Deletion",
        "ErrorCode",
        "JobError",
        "JobInfo",
        "Progress",
        "Resources",
        "State",
    ],
    "wire.kinds.netcheck": ["NetcheckResult"],
    "wire.kinds.predict": ["PredictResult"],
    "wire.kinds.run": ["RunResult"],
    "wire.kinds.sweep": ["SweepResult"],
    "wire.leaderboard": ["LeaderboardTable"],
    "wire.samples": ["ScoredSample"],
    "wire.usage": ["Usage"],
}

__all__ = [
    "AnalyzeResult",
    "Artifact",
    "AsyncClient",
    "AsyncJob",
    "BadRequest",
    "CheckResult",
    "Checkpoint",
    "Client",
    "ClusterInfo",
    "Comparison",
    "Conflict",
    "CorruptArtifact",
    "Deletion",
    "DownloadResult",
    "ErrorCode",
    "EvaluateResult",
    "FolderConflict",
    "Forbidden",
    "GateResult",
    "Job",
    "JobCancelled",
    "JobError",
    "JobFailed",
    "JobInfo",
    "LeaderboardTable",
    "MusterError",
    "NetcheckResult",
    "NotFound",
    "OverCap",
    "PredictResult",
    "Progress",
    "RequestError",
    "Resources",
    "RunResult",
    "ScoredSample",
    "State",
    "SweepResult",
    "Unauthorized",
    "Unavailable",
    "Usage",
    "Verdict",
    "WaitTimeout",
    "local",
]

if not TYPE_CHECKING:  # or a checker would accept any name

    def __getattr__(name: str) -> Any:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"muster.{module}"), name)
        raise AttributeError(f"module 'muster' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
