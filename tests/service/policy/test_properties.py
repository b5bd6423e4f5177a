"""What holds for the policy on any cluster and workload, over simulated time."""

import math
from dataclasses import replace
from itertools import cycle, pairwise

from hypothesis import given
from hypothesis import strategies as st

from muster.wire.access import Caps
from muster_service.policy.admission import Policy
from muster_service.policy.packing import add, gang_of, most_workers, pack, subtract
from muster_service.store.queue import Queued
from tests.support.policy import decide, node, shape
from tests.support.simulation import Job, Simulation

PREEMPT_AFTER_S = 2

clusters = st.lists(st.tuples(st.integers(2, 8), st.integers(0, 2)), min_size=1, max_size=3).map(
    lambda sizes: [node(str(number), *size) for number, size in enumerate(sizes)]
)


@st.composite
def requests(draw, priorities=st.integers(-1, 2)):  # noqa: B008
    workers = draw(st.integers(1, 5))
    fewest = draw(st.none() | st.integers(1, workers))
    wanted = shape(workers, draw(st.integers(1, 2)), draw(st.integers(0, 1)), min_workers=fewest)
    return Queued("", wanted, draw(st.sampled_from("abc")), priority=draw(priorities), preemptible=draw(st.booleans()))


def workloads(longest_s, **options):
    return st.lists(
        st.tuples(requests(**options), st.integers(1, longest_s), st.integers(0, 3)), min_size=1, max_size=12
    )


def caps_of(cpus=st.none()):  # noqa: B008
    own = {"weight": st.sampled_from([None, 3]), "max_priority": st.sampled_from([None, 2]), "cpus": cpus}
    return st.tuples(*(st.builds(Caps, owner=st.just(owner), **own) for owner in "abc"))


def submit(cluster, number, request, work_s, grace_s):
    return cluster.submit(Job(replace(request, id=str(number), seq=number), work_s, grace_s))


def can_run(job, nodes):
    return most_workers(job.queued.shape, nodes) >= job.queued.shape.fewest_workers


@given(clusters, workloads(40), caps_of(st.none() | st.just(10)))
def test_nothing_is_overcommitted_and_every_job_ends(nodes, workload, caps):
    cluster, jobs = Simulation(Policy(3, (), PREEMPT_AFTER_S), nodes, caps, restart_s=1), []

    def check(decision, queue, _):
        assert decision.cold_starts.keys() | decision.full_reasons().keys() == {job.id for job in queue}
        assert all(min(left.cpus, left.gpus) >= 0 for left in cluster.free().values())
        for each in caps:
            own = [job for job in cluster.running.values() if job.queued.owner == each.owner]
            assert sum(job.placement.total.cpus for job in own) <= (each.cpus or math.inf)

    for now in range(1000):
        jobs += [submit(cluster, now, *workload[now])] if now < len(workload) else []
        cluster.schedule(check)
        if now >= len(workload) and not cluster.running:
            break
        cluster.advance(1)
    assert [job.ended_at is not None for job in jobs] == [can_run(job, nodes) for job in jobs]
    for job in jobs:
        wanted = job.queued.shape
        assert all(wanted.fewest_workers <= workers <= wanted.workers for _, workers in job.starts)
        assert all(later - earlier >= PREEMPT_AFTER_S for (earlier, _), (later, _) in pairwise(job.starts))
        assert job.queued.preemptible or all(a < b for (_, a), (_, b) in pairwise(job.starts))


@given(clusters, workloads(5, priorities=st.just(0)), requests(st.just(0)), caps_of())
def test_under_endless_arrivals_of_its_own_priority_no_job_starves(nodes, workload, request, caps):
    cluster, watched = Simulation(Policy(3, (), PREEMPT_AFTER_S), nodes, caps), None
    for now, arrival in zip(range(200), cycle(workload), strict=False):
        if now == 8:
            watched = submit(cluster, now, request, 1, 0)
        elif sum(len(own) for key, own in cluster.subqueues.items() if key == (arrival[0].owner, arrival[0].shape)) < 3:
            submit(cluster, now, *arrival)
        cluster.schedule()
        cluster.advance(1)
        if watched and (watched.starts or not can_run(watched, nodes)):
            break
    assert bool(watched.starts) == can_run(watched, nodes)


@given(st.integers(1, 3), st.integers(1, 4), st.lists(st.integers(1, 12), min_size=2, max_size=5))
def test_a_large_job_gets_the_room_beside_its_owners_endless_one(held, gap, lengths):
    cluster = Simulation(Policy(3), [node("n", 8)])
    submit(cluster, 0, Queued("", shape(held), "a"), math.inf, 0)
    for now, work_s in zip(range(1, 100), cycle(lengths), strict=False):
        for number in range(3 - len(cluster.subqueues["b", shape(1)])):
            submit(cluster, 10 * now + number, Queued("", shape(1), "b"), work_s + number, 0)
        if now == 20:
            large = submit(cluster, 10 * now + 9, Queued("", shape(9 - held - gap), "a"), 1, 0)
        cluster.schedule()
        cluster.advance(1)
    assert large.starts


@given(clusters, workloads(60), caps_of())
def test_each_preemption_lets_a_higher_job_start_within_the_grace_period(nodes, workload, caps):
    cluster, due = Simulation(Policy(3, (), PREEMPT_AFTER_S), nodes, caps), []
    most = {each.owner: each.max_priority or 0 for each in caps}

    def is_higher(job, other):
        if job.owner == other.owner:
            return job.priority > other.priority
        return min(job.priority, most[job.owner]) > min(other.priority, most[other.owner])

    def check(decision, queue, running):
        gainers = [job for job in queue if job.id in cluster.policy.promises]
        for each in (each for each in running if decision.stops.get(each.job.id, math.inf) < each.workers):
            assert each.job.preemptible
            assert any(is_higher(job, each.job) for job in gainers)
        if decision.stops:
            due.extend((job.id, cluster.now) for job in gainers)

    jobs = {}
    for now in range(50):
        if now % 2 == 0 and now // 2 < len(workload):
            jobs[str(now)] = submit(cluster, now, *workload[now // 2])
        cluster.schedule(check)
        cluster.advance(1)
    for job_id, since in (each for each in due if each[1] < 46):
        assert any(since <= started_at <= since + 3 for started_at, _ in jobs[job_id].starts)


@given(clusters, st.lists(requests(st.integers(-1, 1)), max_size=12), requests(st.just(2)))
def test_a_job_preempts_just_when_that_makes_it_fit_and_spares_all_that_it_can(nodes, others, request):
    cluster = Simulation(Policy(0, (), 0), nodes)
    for number, other in enumerate(others):
        submit(cluster, number, replace(other, owner="a"), 99, 9)
    cluster.schedule()
    running, least = list(cluster.running.values()), gang_of(request.shape, request.shape.fewest_workers)
    cluster.policy.promises.clear()
    submit(cluster, 99, replace(request, owner="a"), 1, 0)
    for key, own in cluster.subqueues.items():
        cluster.subqueues[key] = [job for job in own if job.queued.id == "99"]
    free, stops = cluster.free(), {}
    cluster.schedule(lambda decision, *_: stops.update(decision.stops))

    def fits_without(jobs):
        room = free
        for job in jobs:
            room = add(room, job.placement)
        return pack(least, nodes, subtract(room, kept(jobs))) is not None

    def kept(jobs):
        promises = cluster.policy.promises if jobs is not everyone else {}
        return [promises[job.queued.id].placement for job in jobs if job.queued.id in promises]

    everyone, victims = (
        [job for job in running if job.queued.preemptible],
        [job for job in running if job.queued.id in stops],
    )
    assert bool(victims) == (fits_without(everyone) and not fits_without([]))
    assert not victims or fits_without(victims)
    assert not any(fits_without([job for job in victims if job is not spared]) for spared in victims)


@given(st.lists(st.integers(-2, 2), max_size=8), st.sampled_from([None, 0, 1]))
def test_one_owners_jobs_start_by_priority_and_then_age(priorities, max_priority):
    queue = {str(number): Queued(str(number), shape(1), "a", priority=each) for number, each in enumerate(priorities)}
    allowances = Simulation(None, [], [Caps(owner="a", max_priority=max_priority)]).allowances()
    starts = decide(queue, [node("n", 8)], allowances=allowances).cold_starts
    assert list(starts) == sorted(queue, key=lambda name: -queue[name].priority)


def test_an_elastic_job_beside_a_stream_of_urgent_ones_settles():
    cluster = Simulation(Policy(3, (), PREEMPT_AFTER_S), [node("n", 4)], restart_s=1)
    elastic = submit(cluster, 0, Queued("", shape(4, min_workers=1), "a", preemptible=True), 10**9, 0)
    for now in range(1, 2049):
        if now % 10 == 0:
            submit(cluster, now, Queued("", shape(2), "a", priority=1), 2, 0)
        cluster.schedule()
        cluster.advance(1)
    growths = sum(later > earlier for (_, earlier), (_, later) in pairwise(elastic.starts))
    assert 3 < growths <= math.log2(2048 / PREEMPT_AFTER_S)
