"""The keywords of the methods that submit a job, for editors and type checkers."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from muster._job_view import JobView
from muster.wire.analyze import Optimizer
from muster.wire.download import Format
from muster.wire.netcheck import Op

Path = str | os.PathLike[str]
Source = Path | JobView[Any]
"""A URI, a path, or a job whose dataset is meant."""
Fields = Mapping[str, Any]


class ResourceOptions(TypedDict, total=False):
    workers: int | None
    cpus_per_worker: float | None
    gpus_per_worker: int | None
    memory_gb_per_worker: float | None
    accelerator_type: str | None


class JobOptions(ResourceOptions, total=False):
    name: str | None
    labels: Mapping[str, str]
    priority: int
    after: str | JobView[Any] | Sequence[str | JobView[Any]]
    timeout_s: float | None
    stall_timeout_s: float
    max_attempts: int
    resources: Fields


class _ModelOptions(JobOptions, total=False):
    revision: str | None
    model_args: Fields
    code: Source | None
    trust_remote_code: bool
    batch_size: int
    dtype: Literal["float32", "float16", "bfloat16"]


class _ProfileOptions(JobOptions, total=False):
    profile: bool
    profile_depth: int


class AnalyzeOptions(_ModelOptions, total=False):
    weights: Source | None
    inputs: Sequence[Fields]
    sequence_length: int
    find: str | None
    highlight: Sequence[str]
    graph_depth: int | None
    normalization_types: Sequence[str]
    freeze_fraction: float | None
    trainable: Sequence[str]
    optimizer: Optimizer
    measure: bool


class CheckOptions(_ModelOptions, total=False):
    reference: Source | None
    forbidden_ops: Sequence[str]
    inputs: Sequence[Fields]
    sequence_length: int
    outputs: Sequence[str]
    export: bool


class DownloadOptions(JobOptions, total=False):
    urls: Sequence[str] | None
    patterns: Sequence[str]
    revision: str | None
    url_column: str | None
    caption_column: str
    format: Format
    shard_size: int
    output: Path | None
    content: Literal["any", "image"]
    resize: int | Fields | None
    max_bytes: int | None
    max_failure_rate: float
    request_timeout_s: float | None
    per_host_rps: float | None
    connections: int
    dns_lookups: int | None
    headers: Mapping[str, Mapping[str, str]]
    robots_txt: bool
    opt_out_tags: Sequence[str]


class EvaluateOptions(_ModelOptions, _ProfileOptions, total=False):
    weights: Source | None
    columns: Mapping[str, str | Sequence[str]]
    label_map: Mapping[str, int | str]
    limit: int | None
    max_skipped: int
    window: int | None
    stride: int | None
    entrypoint: str | None
    metrics_entrypoint: str | None
    seed: int
    resamples: int | None


class NetcheckOptions(JobOptions, total=False):
    ops: Sequence[Op]
    sizes: Sequence[int]
    iterations: int
    warmup: int


class RunOptions(_ProfileOptions, total=False):
    args: Sequence[str]
    kwargs: Fields
    env: Mapping[str, str]
    pip: Sequence[str]
    roles: Mapping[str, int]
