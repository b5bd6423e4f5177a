import pytest

import muster
from tests.support.jobs import ENDLESS, QUICK, blocking, numbers_table, running, scripted, waits_because
from tests.support.service import is_alive, titled
from tests.support.waiting import until

WHOLE = {"workers": 1, "cpus_per_worker": 4}
"""The shape that takes every CPU, so that the service has no other gang."""


def test_jobs_start_by_priority_then_age(client):
    blocker = blocking(client, cpus_per_worker=4)
    jobs = [client.netcheck(**QUICK, **WHOLE, priority=priority) for priority in (0, -1, 5, 0, 5)]
    waits_because(jobs[0], "waiting for running jobs")
    cluster = client.cluster()
    assert (cluster.queue_length, cluster.active_jobs, cluster.used.cpus, cluster.free.cpus) == (5, 1, 4, 0)
    blocker.cancel()
    assert sorted(range(5), key=lambda index: jobs[index].wait().started_at) == [2, 4, 0, 3, 1]


def test_a_warm_gang_is_reused_and_its_death_costs_no_attempt(service):
    def run():
        job = service.client.netcheck(**QUICK, **WHOLE).wait()
        assert job.attempt == 1
        until(lambda: [gang.resources.cpus_per_worker for gang in service.client.cluster().warm_gangs] == [4])
        return job.info.gang

    def only_rank():
        return until(lambda: len(ranks := titled(service.processes(), "ray::RankActor")) == 1 and ranks[0])

    gang, rank = run(), only_rank()
    assert (run(), only_rank()) == (gang, rank)
    rank.kill()
    until(lambda: not is_alive(rank))
    assert run() != gang


def test_nothing_of_one_jobs_code_is_seen_by_the_next(client, tmp_path):
    for _ in range(2):  # with room for a second gang, the next job might not be given the first one's
        job = client.evaluate(**scripted(numbers_table(tmp_path, 2)), **WHOLE).wait()
        assert "[rank 0] built; an earlier job left its mark: False" in job.logs().splitlines()


def test_small_jobs_pass_a_large_one_but_cannot_starve_it(client):
    blocker = blocking(client)
    large = client.netcheck(**QUICK, **WHOLE)
    client.netcheck(**QUICK, workers=1).wait()

    def a_small_job_is_held():
        small = client.netcheck(**QUICK, workers=1)
        until(lambda: small.refresh().state.ended or large.id in (small.waiting_reason or ""))
        return not small.state.ended and small

    held = until(a_small_job_is_held)
    assert large.refresh().state == "queued"
    blocker.cancel()
    assert large.wait().finished_at <= held.wait().started_at


def test_a_job_that_can_never_fit_says_so_blocks_nobody_and_holds_nothing(client):
    greedy = client.netcheck(workers=64, gpus_per_worker=8, priority=100)
    waits_because(greedy, "cannot fit")
    assert "GPU" in greedy.waiting_reason
    assert client.netcheck(**QUICK, workers=1).wait().result.correct
    assert greedy.cancel().state == greedy.cancel().state == "cancelled"
    until(lambda: (client.cluster().queue_length, client.cluster().used.cpus) == (0, 0))


def test_a_pipeline_runs_in_order_and_a_cancelled_parent_ends_it(client):
    first = client.netcheck(**QUICK, workers=1)
    second = client.netcheck(**ENDLESS, workers=1, after=[first])
    third = client.netcheck(**QUICK, workers=1, after=second)
    fourth = client.download(f"{third.uri}/result.json")
    assert running(second).started_at >= first.refresh().finished_at
    waits_because(third, second.id)
    second.cancel()
    with pytest.raises(muster.JobFailed, match=f"needs job {second.id}, which was cancelled") as failed:
        fourth.wait()
    assert failed.value.error.code == third.refresh().error.code == "dependency_failed"
