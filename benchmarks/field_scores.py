"""Each task on all its public data, beside its field's libraries. Words on the command line choose the tasks.

SciFact is held against the figure that MTEB publishes, and its rankings are scored again by trec_eval.
"""

import sys
import tempfile
from contextlib import closing
from pathlib import Path

import torch

from benchmarks.measuring import meets
from benchmarks.quiet_ranks import QuietRanks
from tests.support.field_scores import CASES, EMBEDDER, scifact, trec_means

MTEB_NDCG = 0.64508


def agrees(result, expected):
    for name, value in result["metrics"].items():
        low, high = result["intervals"][name]
        what = f"  {name} is {value:.5f} ({low:.3f} to {high:.3f}); its distance from the library's"
        yield meets(what, abs(value - expected[name]), most=1e-5)


def retrieval(ranks):
    folder, _, _, qrels = scifact()
    ended = ranks.succeed("evaluate", task="text-retrieval", model=f"hf:{EMBEDDER}", data=str(folder))
    run = {row["sample"]: dict(zip(row["ranking"], row["scores"], strict=True)) for row in ended.predictions()}
    yield from agrees(ended.result, trec_means(qrels, run))
    yield meets("  that of ndcg@10 from MTEB's", abs(ended.result["metrics"]["ndcg@10"] - MTEB_NDCG), most=0.003)


def main(words):
    verdicts = []
    with tempfile.TemporaryDirectory() as folder, closing(QuietRanks(folder, torch.get_num_threads())) as ranks:
        for case in (each for each in CASES if any(word in each for word in words)):
            print(case, flush=True)
            if case == "text-retrieval":
                verdicts += retrieval(ranks)
            else:
                params, expected = CASES[case](Path(folder), None)
                verdicts += agrees(ranks.succeed("evaluate", task=case.split()[0], **params).result, expected)
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or [""]))
