"""Runs Ray Data as a peer, on a cluster of its own that has started already."""

import os
import sys
from contextlib import contextmanager
from subprocess import DEVNULL, PIPE, Popen

import numpy as np

from benchmarks.measuring import PEERS
from tests.support.ray_cluster import RayCluster


@contextmanager
def ray_data(task, model, texts, workers):
    """Yield a function that takes a file's lines through the model, and returns the seconds and the outputs."""

    def run():
        print(file=peer.stdin, flush=True)
        return float(next(line for line in peer.stdout if line.startswith("seconds ")).split()[1]), np.load(outputs)

    with RayCluster() as cluster:
        cluster.add_node(num_cpus=workers)
        outputs, variables = texts.with_suffix(".npy"), cluster.environment | {"RAY_ADDRESS": cluster.address}
        command = [sys.executable, PEERS / "map_batches.py", task, model, texts, outputs, str(workers)]
        with Popen(command, env=os.environ | variables, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True) as peer:
            yield run
