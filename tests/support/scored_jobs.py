"""Evaluations that are ended in the store with made-up predictions, without ranks."""

import numpy as np
import pyarrow as pa

from muster.wire.jobs import Progress
from muster_service.store import attempts
from muster_workers.base.messages import Outcome
from muster_workers.data.parquet import to_parquet
from tests.support.evaluation_results import a_result

PARAMS = {"model": "hf:a/b", "task": "text-classification", "data": "/data.csv"}


def finish(store, job_id, result, artifacts=None, error=None):
    outcome = Outcome(result and result.model_dump(mode="json"), artifacts or {}, error)
    assert store.do(attempts.publish, store.claim(job_id), outcome, Progress())
    return job_id


def score(store, storage, job_id, right, **fields):
    """End a classifier's job, which was right on the samples that `right` marks."""
    right, index = np.asarray(right, bool), np.arange(len(right))
    columns = {"index": index, "sample": index.astype(str), "sample_hash": index, "label": index * 0}
    table = pa.table(columns | {"prediction": 1 - right, "loss": 1.0 - right})
    stored = storage.put(f"jobs/{job_id}/predictions.parquet", to_parquet(table))
    result = a_result(metrics={"accuracy": right.mean(), "log_loss": 1 - right.mean()}, samples=len(right), **fields)
    return finish(store, job_id, result, {"predictions.parquet": stored})
