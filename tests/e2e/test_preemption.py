"""Fair share, preemption and elastic jobs, on real ranks."""

import json

from tests.support.jobs import QUICK, HeldJob, blocking, numbers_table, scripted, waits_because
from tests.support.waiting import until

WHOLE = {"workers": 1, "cpus_per_worker": 4}

SAVES_WHEN_TOLD = """
import signal, sys, time
from muster_workers import rank

def save(*_):
    time.sleep(1)
    rank.save_checkpoint("saved in its grace period")
    sys.exit(1)

if (found := rank.load_checkpoint()) is None:
    signal.signal(signal.SIGTERM, save)
    print("ready", flush=True)
    time.sleep(600)
print(found)
"""

STEPS_UNTIL_IT_HAS_GROWN = """
import time
from muster_workers import rank

print("resumed:", rank.load_checkpoint() is not None)
for step in range(1, 10_000 if rank.world_size() == 1 else 0):
    rank.save_checkpoint(step)
    rank.progress(step, 10_000)
    time.sleep(0.2)
"""


def test_a_preempted_job_loses_no_attempt_and_no_unit_and_gives_the_undisturbed_hash(service, tmp_path):
    held = HeldJob(service.client, tmp_path, workers=2, cpus_per_worker=1.5, max_attempts=1)
    held.wait_until_held()
    powerless = service.member().client.netcheck(**QUICK, workers=2, priority=9)
    waits_because(powerless, "It is number 1 in the queue, and other owners hold 3 of the 4 CPUs")
    urgent = blocking(service.client, cpus_per_worker=4, priority=1)
    assert (held.job.refresh().state, held.job.preemptions, powerless.refresh().state) == ("queued", 1, "queued")
    held.release()
    urgent.cancel()
    held.assert_finished_once()
    assert "A job of higher priority has preempted it" in held.job.logs()


def test_a_preemptible_program_gets_its_grace_period(client, command, tmp_path):
    (tmp_path / "train.py").write_text(SAVES_WHEN_TOLD)
    flags = ["--preemptible", "--priority", -1, "--cpus-per-worker", 4, "--set", "max_attempts=1", "--detach"]
    job = client.job(command("run", tmp_path / "train.py", *flags).stdout.strip())
    until(lambda: "ready" in job.logs())
    assert client.netcheck(**QUICK, workers=1).wait(120).info.preemptible is False
    assert (job.wait(120).preemptions, "saved in its grace period" in job.logs()) == (1, True)
    assert job.stored_bytes == sum(each.size for each in (*job.artifacts(), *job.checkpoints()))
    assert "preempted once" in command("show", job.id).stdout


def test_a_job_that_goes_from_one_worker_to_four_to_two_gives_the_undisturbed_hash(client, tmp_path):
    def has_ranks(count):
        until(lambda: len(job.refresh().ranks) == count or job.state.ended)
        assert job.state == "running", job.error

    params = scripted(numbers_table(tmp_path, 16_000), slow_until=tmp_path / "gate")
    blocker = blocking(client, cpus_per_worker=3)
    job = client.evaluate(**params, workers=4, min_workers=1, max_attempts=1)
    has_ranks(1)
    blocker.cancel()
    has_ranks(4)
    until(lambda: job.logs().count("Planned") == 2)
    blocking(client, cpus_per_worker=2, priority=1)
    has_ranks(2)
    (tmp_path / "gate").touch()
    undisturbed = client.evaluate(**params, workers=1).wait(120).result
    assert (job.wait(120).result.predictions_sha256, job.result.metrics) == (
        undisturbed.predictions_sha256,
        undisturbed.metrics,
    )
    assert (job.attempt, job.preemptions, job.resources.workers, job.resources.min_workers) == (3, 0, 4, 1)
    assert "It shrinks from 4 workers to 2" in job.logs()
    assert job.retry(workers=1).cancel().resources.min_workers is None


def test_owners_take_turns_and_each_sees_only_its_own_queue(service, command):
    blocker, members = blocking(service.client, cpus_per_worker=4), [service.member(), service.member()]
    first, second = ([each.client.netcheck(**QUICK, **WHOLE, name=each.owner) for _ in range(3)] for each in members)
    waits_because(second[0], "It is number 2 in the queue")
    shown = command("cluster", token=members[1].token.secret).stdout
    assert [text in shown for text in (second[2].id, "(others)", "number 2", first[0].id, members[0].owner)] == [
        True
    ] * 3 + [False] * 2
    owners = json.loads(command("cluster", "--json").stdout)["owners"]
    assert {each["owner"]: (each["used"]["cpus"], each["queued_jobs"]) for each in owners} == {
        "admin": (4, 0),
        **{each.owner: (0, 3) for each in members},
    }
    blocker.cancel()
    assert [job.owner for job in sorted(first + second, key=lambda job: job.wait(120).started_at)] == [
        each.owner for each in members
    ] * 3


def test_an_elastic_program_grows_from_its_checkpoint(client, tmp_path):
    (tmp_path / "train.py").write_text(STEPS_UNTIL_IT_HAS_GROWN)
    blocker = blocking(client, cpus_per_worker=3)
    job = client.run(tmp_path / "train.py", workers=2, min_workers=1, max_attempts=1)
    until(lambda: job.refresh().stored_bytes)
    blocker.cancel()
    assert "[rank 1] resumed: True" in job.wait(120).logs()
