"""Requests and probes that many tests share."""

import hashlib
from collections import Counter
from pathlib import Path

import torch

from tests.support.models.scripted import scripted_logits
from tests.support.waiting import until

MODELS = Path(__file__).with_name("models")

QUICK = {"ops": ["all_reduce"], "sizes": [4], "iterations": 1, "warmup": 0}
ENDLESS = {"ops": ["all_reduce"], "sizes": [4], "iterations": 10**9}
"""QUICK and ENDLESS are the params of a netcheck that ends at once, and of one that never ends."""


def numbers_table(folder, rows):
    path = Path(folder, "numbers.csv")
    path.write_text("text,label\n" + "".join(f"{number},{number % 2}\n" for number in range(rows)))
    return str(path)


def scripted(data, batch_size=16, **script):
    """Return params that evaluate models/scripted.py. With batches of 16 and up to 300 rows, a unit is one batch."""
    return {
        "model": "python:scripted:Scripted",
        "code": str(MODELS / "scripted.py"),
        "task": "text-classification",
        "data": data,
        "batch_size": batch_size,
        "model_args": {name: str(value) if isinstance(value, Path) else value for name, value in script.items()},
    }


class HeldJob:
    """An evaluation of 96 rows that finishes its first three units and then waits to be released."""

    def __init__(self, client, folder, **options):
        self._journal, self._gate = Path(folder, "journal"), Path(folder, "gate")
        params = scripted(numbers_table(folder, 96), journal=self._journal, gate=self._gate, hold_from=48)
        self.job = client.evaluate(**params, **options)

    def wait_until_held(self):
        until(lambda: all(f"Unit {unit} done" in self.job.logs() for unit in range(3)))
        return self.job.refresh()

    def release(self):
        self._gate.touch()

    def times_scored(self):
        return Counter(map(int, self._journal.read_text().split()))

    def assert_finished_once(self, job=None):
        result = (job or self.job).wait(120).result
        assert (result.samples, result.metrics["accuracy"]) == (96, 86 / 96)
        assert result.predictions_sha256 == _undisturbed_hash()
        assert self.times_scored() == Counter(range(96))


def _undisturbed_hash():
    """Compute `predictions_sha256` by the formula in docs/evaluate.md, from the model's logits in batches of 16."""
    numbers = torch.arange(96)
    logits = torch.cat([scripted_logits(batch[:, None].float(), 10) for batch in numbers.split(16)]).double()
    columns = numbers, numbers % 2, logits.argmax(1), logits.log_softmax(1).amax(1).exp()
    return hashlib.sha256(b"".join(column.numpy().tobytes() for column in columns)).hexdigest()


def running(job):
    until(lambda: job.refresh().state == "running" or job.state.ended)
    assert job.state == "running", job.error
    return job


def blocking(client, **options):
    """Return a running job of one worker that only takes up room. An ENDLESS netcheck would keep a core busy."""
    return running(client.run(Path(__file__).with_name("idle") / "idle.py", workers=1, grace_s=0, **options))


def waits_because(job, words):
    until(lambda: words in (job.refresh().waiting_reason or "") or job.state != "queued")
    assert job.state == "queued"
