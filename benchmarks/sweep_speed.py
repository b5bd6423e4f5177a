"""A sweep of 200 tiny evaluations, beside the same jobs submitted one by one to the same warm gang."""

import sys
import tempfile
import time
from pathlib import Path

import transformers

from benchmarks.measuring import meets
from tests.support.service import Service
from tests.support.tiny_models import save_language_model

JOBS, ROUNDS = 200, 2


def one_by_one(client, params):
    """Submit all before waiting for any, which is the fastest that a loop can be. It ranks nothing."""
    jobs = [client.evaluate(**params, seed=seed, workers=1) for seed in range(JOBS)]
    return [job.wait() for job in jobs]


def swept(client, params):
    sweep = client.sweep({"kind": "evaluate", "params": params}, {"params.seed": range(JOBS)}, workers=1).wait()
    sweep.read_artifact("report.html")
    assert [row.tied_with_best for row in sweep.result.rows] == [True] * JOBS
    return client.jobs(parent=sweep, limit=None)


def main():
    with tempfile.TemporaryDirectory() as name, Service(name, "--cpus", 1) as service:
        save_language_model(model := Path(name, "model"), transformers.BertForSequenceClassification)
        (data := Path(name, "data.csv")).write_text("text,label\n" + "a b c,0\nd e,1\n" * 16)
        params = {"model": f"hf:{model}", "task": "text-classification", "data": str(data)}
        service.client.evaluate(**params, workers=1).wait()
        seconds, gangs = {one_by_one: [], swept: []}, set()
        for way in [one_by_one, swept] * ROUNDS:
            started = time.perf_counter()
            gangs |= {job.info.gang for job in way(service.client, params)}
            seconds[way].append(time.perf_counter() - started)
            print(f"{way.__name__:12}{seconds[way][-1]:6.1f} s")
    ratio = sum(seconds[swept]) / sum(seconds[one_by_one])
    return all([meets("a sweep's time over the loop's", ratio, most=1.2), meets("gangs", len(gangs), most=1)])


if __name__ == "__main__":
    sys.exit(not main())
