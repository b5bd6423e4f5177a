"""The keywords of the methods that submit a job, for editors and type checkers. None leaves one out."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from muster._sdk.job_view import JobView
from muster.wire.kinds.analyze import Optimizer
from muster.wire.kinds.download import Format
from muster.wire.kinds.netcheck import Op
from muster.wire.specs import Direction

Path = str | os.PathLike[str]
Source = Path | JobView[Any]
"""A URI, a path, or a job whose dataset is meant."""
Fields = Mapping[str, Any]
Texts = list[str] | tuple[str, ...]  # a Sequence[str] would let one bare text through


class ResourceOptions(TypedDict, total=False):
    workers: int | None
    min_workers: int | None
    cpus_per_worker: float | None
    gpus_per_worker: int | None
    memory_gb_per_worker: float | None
    accelerator_type: str | None


class JobOptions(ResourceOptions, total=False):
    name: str | None
    labels: Mapping[str, str] | None
    priority: int | None
    preemptible: bool | None
    after: str | JobView[Any] | Sequence[str | JobView[Any]] | None
    timeout_s: float | None
    stall_timeout_s: float | None
    max_attempts: int | None
    grace_s: float | None
    notify: Mapping[str, str] | None
    resources: Fields | None


class JobChangeOptions(TypedDict, total=False):
    name: str | None
    labels: Mapping[str, str]
    pinned: bool
    shared_with: Texts


class JobFilters(TypedDict, total=False):
    state: str | None
    kind: str | None
    label: str | Sequence[str] | Mapping[str, str]
    owner: str | None
    q: str | None
    parent: str | JobView[Any] | None


class _ModelOptions(JobOptions, total=False):
    revision: str | None
    weights_key: str | None
    weights_prefix: str | None
    adapter: Source | None
    model_args: Fields | None
    code: Source | None
    trust_remote_code: bool | None
    env: Mapping[str, str] | None
    pip: Texts | None
    batch_size: int | None
    dtype: Literal["float32", "float16", "bfloat16"] | None


class _ProfileOptions(JobOptions, total=False):
    profile: bool | None
    profile_depth: int | None


class AnalyzeOptions(_ModelOptions, total=False):
    weights: Source | None
    inputs: Sequence[Fields] | None
    sequence_length: int | None
    find: str | None
    highlight: Texts | None
    graph_depth: int | None
    normalization_types: Texts | None
    freeze_fraction: float | None
    trainable: Texts | None
    optimizer: Optimizer | None
    autocast: Literal["float16", "bfloat16"] | None
    activation_checkpointing: bool | None
    lora_rank: int | None
    gpus: int | None
    new_tokens: int | None
    decoder_length: int | None
    gpu: str | Fields | None
    measure: bool | None


class CheckOptions(_ModelOptions, total=False):
    reference: Source | None
    forbidden_ops: Texts | None
    inputs: Sequence[Fields] | None
    sequence_length: int | None
    outputs: Texts | None
    export: bool | None


class DownloadOptions(JobOptions, total=False):
    urls: Texts | None
    patterns: Texts | None
    revision: str | None
    encoding: str | None
    url_column: str | None
    caption_column: str | None
    format: Format | None
    shard_size: int | None
    output: Path | None
    content: Literal["any", "image"] | None
    resize: int | Fields | None
    dedupe: Literal["url", "content"] | None
    exclude: Source | Fields | Sequence[Source | Fields] | None
    min_size: int | None
    max_aspect_ratio: float | None
    max_bytes: int | None
    max_failure_rate: float | None
    request_timeout_s: float | None
    per_host_rps: float | None
    connections: int | None
    dns_lookups: int | None
    headers: Mapping[str, Mapping[str, str]] | None
    robots_txt: bool | None
    opt_out_tags: Texts | None


class _TaskOptions(_ModelOptions, _ProfileOptions, total=False):
    weights: Source | None
    columns: Mapping[str, str | Sequence[str]] | None
    label_map: Mapping[str, int | str | None] | None
    classes: Texts | Source | None
    split: str | None
    subset: str | None
    encoding: str | None
    task_args: Fields | None
    prompt: Fields | None
    generation: Fields | None
    endpoint: Fields | None
    limit: int | None
    shuffle: bool | None
    max_skipped: int | None
    window: int | None
    stride: int | None
    entrypoint: str | None
    seed: int | None
    keep: Texts | None


class EvaluateOptions(_TaskOptions, total=False):
    metrics_entrypoint: str | None
    resamples: int | None
    slices: Texts | None
    require: Mapping[str, Mapping[str, float]] | None
    directions: Mapping[str, Direction] | None


class PredictOptions(_TaskOptions, total=False):
    output: Path | None


class SweepOptions(JobOptions, total=False):
    """Its labels, priority, `preemptible` and resources go to its jobs too."""


class GateOptions(JobOptions, total=False):
    margin: float | None
    require_no_worse: bool | None


class NetcheckOptions(JobOptions, total=False):
    ops: Sequence[Op] | None
    sizes: Sequence[int] | None
    iterations: int | None
    warmup: int | None


class RunOptions(_ProfileOptions, total=False):
    args: Texts | None
    kwargs: Fields | None
    env: Mapping[str, str] | None
    pip: Texts | None
    inputs: Mapping[str, Source] | None
    roles: Mapping[str, int] | None
