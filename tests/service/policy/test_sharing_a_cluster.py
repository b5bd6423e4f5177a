"""Fair share, preemption and elastic jobs, in single decisions."""

import pytest

from muster.errors import BadRequest
from muster.wire.access import Caps
from muster.wire.requests import parse_job
from muster_service.gangs.sizing import choose_resources
from muster_service.policy.admission import Policy
from muster_service.policy.packing import Placement, gang_of
from muster_service.policy.running import Pace, Running
from muster_service.store.caps import Allowance
from tests.support.policy import decide, node, on, queued, shape

FOUR = [node("n", 4)]


def runs(name, wanted, workers=None, where="n", started_at=-100, pace=None, stopping=False, **fields):
    gang = gang_of(wanted, workers or wanted.workers)
    job = queued(name, wanted, **{"preemptible": True} | fields)
    return Running(job, Placement(gang, (where,) * gang.workers), started_at, stopping, pace)


def urgent(wanted, name="urgent", priority=5, **fields):
    return {name: queued(name, wanted, priority=priority, **fields)}


def caps(owner, held=None, **limits):
    return {owner: Allowance(Caps(owner=owner, **limits), **held or {})}


def test_owners_get_their_weights_of_their_dominant_resources():
    """The first is the example of Ghodsi and others' paper on dominant resource fairness."""
    queue = {f"a: {n}": shape(1, 1, memory_gb_per_worker=4) for n in range(9)}
    queue |= {f"b: {n}": shape(1, 3, memory_gb_per_worker=1) for n in range(9)}
    assert sorted(name[0] for name in decide(queue, [node("n", 9, memory_gb=18)]).cold_starts) == [*"aaabb"]
    queue = {f"{owner}: {n}": shape(1, gpus=1) for owner in "ab" for n in range(9)}
    starts = decide(queue, [node("n", 64, 8)], allowances=caps("b", weight=3)).cold_starts
    assert sorted(name[0] for name in starts) == [*"aabbbbbb"]


@pytest.mark.parametrize(("weight", "turns"), [(1, "abababab"), (3, "abbbabbb")])
def test_owners_take_turns_when_each_job_fills_the_cluster(weight, turns):
    policy, queue, order = Policy(10), {f"{owner}: {n}": shape(4) for owner in "ab" for n in range(8)}, ""
    for now in range(8):
        [name] = decide(queue, FOUR, policy=policy, now=now, allowances=caps("b", weight=weight)).cold_starts
        order += name[0]
        del queue[name]
    assert order.count("b") == turns.count("b")
    assert order.startswith(turns[:3])


def test_a_priority_counts_in_full_among_an_owners_own_jobs_and_only_up_to_its_cap_against_others():
    def first(allowances=None, **fields):
        queue = {"a: old": shape(4), "b: old": shape(4)} | urgent(shape(4), "b: urgent", **fields)
        return [*decide(queue, FOUR, allowances=allowances).cold_starts]

    assert first() == first(caps("b", max_priority=0), by_admin=True) == ["a: old"]
    assert (
        first(caps("b", max_priority=1)) == first(by_admin=True) == first(caps("a", max_priority=-1)) == ["b: urgent"]
    )


def test_victims_go_by_priority_and_then_newest_and_those_not_needed_are_spared():
    running = [runs("old", shape(1)), runs("new", shape(1), started_at=-50), runs("low", shape(2), priority=-1)]
    stops = [decide(urgent(shape(workers)), FOUR, running).stops for workers in (1, 3, 4)]
    assert stops == [{"low": 0}, {"low": 0, "new": 0}, {"low": 0, "new": 0, "old": 0}]
    running = [runs("small", shape(1), priority=-1), runs("large", shape(3))]
    assert decide(urgent(shape(3)), FOUR, running).stops == {"large": 0}
    running = [runs("large", shape(2)), *(runs(name, shape(1), started_at=-50) for name in "xy")]
    assert decide(urgent(shape(2)), FOUR, running).stops == {"large": 0}
    running = [runs("elsewhere", shape(1), where="m", priority=-1), runs("here", shape(4))]
    assert decide(urgent(shape(1, 4)), [*FOUR, node("m", 1)], running).stops == {"here": 0}


@pytest.mark.parametrize(
    "other", [runs("x", shape(2), preemptible=False), runs("x", shape(2), priority=5), runs("b: x", shape(2))]
)
def test_nothing_is_preempted_if_the_job_would_not_fit_then(other):
    decision = decide(urgent(shape(4)), FOUR, [runs("victim", shape(2)), other])
    assert (decision.stops, decision.reasons["urgent"]) == ({}, "waiting for running jobs to free room for 4 x (1 CPU)")


def test_a_young_job_is_safe_and_meanwhile_nothing_else_takes_the_room():
    queue, running = urgent(shape(4)) | {"small": shape(1)}, [runs("victim", shape(2), started_at=0)]
    early = decide(queue, FOUR, running, now=29)
    assert (early.stops, early.cold_starts, "have run for 30 s" in early.reasons["urgent"]) == ({}, {}, True)
    assert decide(queue, FOUR, running, now=30).stops == {"victim": 0}


def test_the_freed_room_goes_to_the_job_that_asked_for_it():
    policy, other = Policy(10), runs("other", shape(1), started_at=-200)
    assert decide(urgent(shape(3)), FOUR, [other, runs("victim", shape(2))], policy=policy).stops == {"victim": 0}
    queue = urgent(shape(3)) | {"b: small": shape(1)}  # whose owner holds nothing, and so comes first
    during = decide(queue, FOUR, [other, runs("victim", shape(2), stopping=True)], policy=policy)
    assert (during.stops, during.cold_starts) == ({}, {})
    assert "held for another owner's job" in during.reasons["b: small"]
    assert decide(queue | {"victim": shape(2)}, FOUR, [other], policy=policy).cold_starts == {"urgent": on("n", 3)}
    assert policy.promises == {}


def test_a_job_takes_other_room_rather_than_wait_for_its_victim_and_a_cancelled_one_frees_its_promise():
    for queue in (urgent(shape(2)), {"later": shape(2)}):
        policy = Policy(10)
        decide(
            urgent(shape(2)), FOUR, [runs("victim", shape(2)), runs("x", shape(2), preemptible=False)], policy=policy
        )
        starts = decide(queue, FOUR, [runs("victim", shape(2), stopping=True)], policy=policy).cold_starts
        assert (starts.keys(), policy.promises) == (queue.keys(), {})


def test_a_job_whose_freed_room_other_work_has_taken_does_not_stop_one_victim_after_another():
    policy, victims = Policy(10), [runs(str(number), shape(1), started_at=number - 100) for number in range(4)]
    assert decide(urgent(shape(1)), FOUR, victims, policy=policy).stops == {"3": 0}
    arguments = urgent(shape(1)), [node("n", 4, external_cpus=1)], victims[:3]
    assert [decide(*arguments, policy=policy, now=now).stops for now in (1, 29, 30)] == [{}, {}, {"2": 0}]


def test_a_start_in_promised_room_leaves_the_warm_gangs_beside_it():
    policy, warm = Policy(10), {"warm": on("n", 1)}
    decide(urgent(shape(3)), FOUR, [runs("victim", shape(2))], warm, policy)
    decision = decide(urgent(shape(3)), FOUR, [], warm, policy)
    assert (decision.cold_starts, decision.evictions) == ({"urgent": on("n", 3)}, [])


def test_an_owner_at_its_cap_preempts_its_own_job_and_nobody_elses():
    running = [runs("own", shape(1), priority=1), runs("b: other", shape(1), priority=-1)]
    assert decide(urgent(shape(1)), FOUR, running, allowances=caps("a", {"cpus": 1}, cpus=1)).stops == {"own": 0}


def test_memory_has_a_cap():
    queue = {name: shape(1, memory_gb_per_worker=4) for name in "xyz"} | {"none": shape(1)}
    decision = decide(queue, [node("n", 8, memory_gb=64)], allowances=caps("a", memory_gb=8))
    assert (list(decision.cold_starts), "cap of 8 GB of memory" in decision.reasons["z"]) == (["x", "y", "none"], True)


def test_an_elastic_job_starts_on_what_is_free_and_allowed():
    elastic, nodes = {"job": shape(8, gpus=1, min_workers=2)}, [node("n", 64, 8)]
    assert decide(elastic, nodes, [on("n", 1, gpus=1)]).cold_starts == {"job": on("n", 7, gpus=1)}
    assert decide(elastic, nodes, allowances=caps("a", gpus=3)).cold_starts == {"job": on("n", 3, gpus=1)}
    assert decide(elastic, nodes, [on("n", 7, gpus=1)]).unmet == {"job": shape(2, gpus=1)}


def test_an_elastic_job_shrinks_as_far_as_it_must_and_keeps_the_rest():
    wanted, policy = shape(4, min_workers=2), Policy(10)
    stops = [decide(urgent(shape(workers)), FOUR, [runs("job", wanted)]).stops for workers in (1, 2, 3)]
    assert stops == [{"job": 3}, {"job": 2}, {"job": 0}]
    beside = [runs("job", shape(2, min_workers=1)), runs("newer", shape(2), started_at=-50)]
    assert decide(urgent(shape(1)), FOUR, beside).stops == {"job": 1}
    decide(urgent(shape(1)), FOUR, [runs("job", wanted)], policy=policy)
    starts = decide({"b: other": shape(1), "job": wanted} | urgent(shape(1)), FOUR, policy=policy).cold_starts
    assert starts == {"job": on("n", 3), "urgent": on("n", 1)}


@pytest.mark.parametrize(
    ("pace", "started_at", "grows"),
    [
        (Pace(28, 10), -30, True),
        (Pace(999, 10, 9999), -9999, False),
        (Pace(26, 10), -30, False),
        (Pace(999, 10), -29, False),
        (None, -999, False),
    ],
)
def test_a_job_grows_once_it_has_settled_and_only_if_that_saves_two_restarts(pace, started_at, grows):
    running = [runs("job", shape(8, min_workers=1), 1, started_at=started_at, pace=pace)]
    assert decide({}, FOUR, running).stops == ({"job": 4} if grows else {})


def test_a_job_grows_neither_past_a_cap_nor_into_room_that_a_job_ahead_waits_for():
    running = [runs("job", shape(4, min_workers=1), 1, pace=Pace(999, 1))]
    assert decide({}, FOUR, running, allowances=caps("a", {"cpus": 1}, cpus=3)).stops == {"job": 3}
    assert decide({"b: large": shape(4)}, FOUR, running).stops == {}
    assert decide(urgent(shape(4), "later", -1), FOUR, running).stops == {"job": 4}


def test_a_job_that_could_grow_asks_the_autoscaler_for_what_it_can_add():
    running = [runs("job", shape(16, min_workers=1), 4, pace=Pace(999, 1))]
    assert decide({}, FOUR, running, policy=Policy(10, [node("1", 4), node("2", 4)])).unmet == {"job": shape(4)}
    assert decide({}, FOUR, running).unmet == {}


def test_a_reason_gives_the_place_and_what_others_hold_and_names_no_job_to_readers():
    gpu, nodes = shape(1, gpus=1), [node("n", 8, 4)]
    queue = {"never": shape(99), "first": gpu, "second": queued("second", gpu, hides_more=True), "third": gpu}
    reasons = decide(queue | {"b: first": gpu}, nodes, [on("n", 3, gpus=1), runs("own", gpu)]).full_reasons()
    assert {name: reason.partition(". ")[2] for name, reason in reasons.items()} == {
        "never": "",
        "b: first": "It is number 1 in the queue, and other owners hold 4 of the 4 GPUs",
        "first": "It is number 2 in the queue, and other owners hold 3 of the 4 GPUs",
        "second": "It is number 3 in the queue, and other owners hold 3 of the 4 GPUs",
        "third": "It is number 4 or later in the queue, and other owners hold 3 of the 4 GPUs",
    }
    queue, policy = {"large": shape(4), "small": queued("small", shape(1), is_shared=True)}, Policy(0)
    decide(queue, FOUR, [on("n", 1)], policy=policy)
    assert "held for another job" in decide(queue, FOUR, [on("n", 1)], policy=policy).reasons["small"]


def test_min_workers_is_checked_and_only_it_must_fit_the_caps():
    def chosen(resources, kind="netcheck", params=None):
        request = parse_job({"kind": kind, "params": params or {}, "resources": resources})
        return choose_resources(request, [node("n", 64)], Caps(owner="a", cpus=6))

    asked = [{"workers": 8, "min_workers": 2}, {"min_workers": 2}, {"min_workers": 5}, {"workers": 2, "min_workers": 2}]
    assert list(map(chosen, asked)) == [shape(8, min_workers=2), shape(4, min_workers=2), shape(5), shape(2)]
    with pytest.raises(BadRequest, match="more than `workers`"):
        chosen({"workers": 2, "min_workers": 3})
    with pytest.raises(BadRequest, match="cap of 6 CPUs"):
        chosen({"workers": 8, "min_workers": 7})
    with pytest.raises(BadRequest, match="need all their 3 ranks"):
        chosen({"min_workers": 1}, "run", {"code": "/a.py", "roles": {"actor": 2, "learner": 1}})
