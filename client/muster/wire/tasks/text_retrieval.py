"""The spec of `text-retrieval`."""

from typing import TYPE_CHECKING

from muster.wire.base import Line, Request
from muster.wire.specs import Capability, MetricSpec, Role, TaskSpec
from muster.wire.tasks.embedding import Prefix

if TYPE_CHECKING:
    from muster.wire.task_params import TaskParams


class RetrievalArgs(Request):
    split: Line | None = None
    """Which file of `qrels` to read. By default it is `test`."""
    query_prefix: Prefix | None = None
    """What comes before each query, in place of the model's own prompt for one."""
    document_prefix: Prefix | None = None
    """The same for each document."""


def _check(params: "TaskParams") -> None:
    if params.split and params.task_args.get("split", params.split) != params.split:
        raise ValueError("`split` and `task_args.split` differ; give only one")
    if params.subset:
        raise ValueError(f"`subset` is not for {params.task}; name the folder that holds the corpus in `data`")
    if params.kept_columns:
        raise ValueError(f"`keep` and `slices` are not for {params.task}, whose samples are no rows of one table")


SPEC = TaskSpec(
    name="text-retrieval",
    summary="Ranks a whole corpus for each query, by the similarity of their vectors.",
    capability=Capability.EMBED_TEXTS,
    roles={"input": Role("text", ("text", "contents", "content", "passage", "document"))},
    metrics=dict.fromkeys(("ndcg@10", "map@10", "mrr@10", "recall@100"), MetricSpec("higher", is_fraction=True)),
    implementation="muster_workers.tasks.text_retrieval.task:TextRetrieval",
    metrics_implementation="muster_workers.tasks.text_retrieval.metrics:RetrievalMetrics",
    args=RetrievalArgs,
    unscored_args={"split", "query_prefix", "document_prefix"},
    check_params=_check,
    examples={
        "evaluate retrieval on a BEIR dataset": {
            "model": "hf:intfloat/e5-small-v2",
            "data": "s3://datasets/scifact/",
            "task_args": {"split": "test", "query_prefix": "query: ", "document_prefix": "passage: "},
        }
    },
)
