import subprocess
import sys
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.wire.access import Caps
from muster.wire.requests import parse_job
from muster_service.gangs.sizing import choose_resources
from muster_service.policy.admission import Policy
from muster_service.policy.packing import pack, subtract
from muster_service.store.caps import Allowance
from tests.support.policy import decide, node, on, shape


def test_jobs_start_in_order_and_whole():
    decision = decide({"first": shape(3), "second": shape(2), "third": shape(1)}, [node("a", 4)])
    assert decision.cold_starts == {"first": on("a", 3), "third": on("a", 1)}
    assert decision.reasons == {"second": "waiting for running jobs to free room for 2 x (1 CPU)"}
    assert decision.unmet == {"second": shape(2)}


@pytest.mark.parametrize(
    ("impossible", "words"),
    [
        (shape(64, gpus=1), "have 4 CPU and 2 GPU"),
        (shape(1, memory_gb_per_worker=9), "8.0 GB of memory"),
        (shape(1, gpus=1, accelerator_type="H100"), "no H100 node (its accelerators: A100)"),
    ],
)
def test_a_shape_that_cannot_fit_says_so_and_never_blocks(impossible, words):
    policy = Policy(10)
    for now in (0, 1000):
        decision = decide({"big": impossible, "small": shape(4)}, [node("a", 4, 2, 8, "A100")], policy=policy, now=now)
        assert list(decision.cold_starts) == ["small"]
        assert "cannot fit" in decision.reasons["big"]
        assert words in decision.reasons["big"]
        assert decision.unmet == {"big": impossible}


def test_backfill_ahead_of_a_large_job_lasts_only_for_a_while():
    policy, nodes, running = Policy(10), [node("a", 4)], [on("a", 1)]
    queue = {"large": shape(4), "small": shape(1)}
    assert not decide({"large": shape(4)}, nodes, running, policy=policy, now=0).cold_starts
    assert list(decide(queue, nodes, running, policy=policy, now=100).cold_starts) == ["small"]
    assert list(decide(queue, nodes, running, policy=policy, now=109).cold_starts) == ["small"]
    held = decide(queue, nodes, running, {"gang": on("a", 1)}, policy, now=110)
    assert not held.cold_starts
    assert not held.warm_starts
    assert "held for job large" in held.reasons["small"]
    assert list(decide(queue, nodes, [], policy=policy, now=111).cold_starts) == ["large"]


def test_a_long_job_on_one_node_does_not_let_small_ones_keep_the_other():
    policy, queue = Policy(0), {"large": shape(1, 4), "small": shape(1)}
    arguments = queue, [node("a", 4), node("b", 4)], [on("a", 1), on("b", 1)]
    assert [list(decide(*arguments, policy=policy).cold_starts) for _ in range(2)] == [["small"], []]


def test_room_held_for_a_gpu_job_leaves_spare_cpus_to_others():
    policy, queue = Policy(0), {"large": shape(2, gpus=1), "gpu": shape(1, gpus=1), "cpu": shape(1)}
    arguments = queue, [node("a", 8, 2)], [on("a", 1, gpus=1)]
    assert list(decide(*arguments, policy=policy).cold_starts) == ["gpu", "cpu"]
    assert list(decide(*arguments, policy=policy).cold_starts) == ["cpu"]


def test_warm_gangs_are_reused_by_shape_and_evicted_only_for_need():
    nodes, warm = [node("a", 4)], {"old": on("a", 1), "new": on("a", 2)}
    assert decide({"job": shape(2)}, nodes, warm=warm).warm_starts == {"job": "new"}
    assert decide({"job": shape(1, 0.5)}, nodes, warm=warm).evictions == []
    assert decide({"job": shape(1, 2)}, nodes, warm=warm).evictions == ["old"]
    assert decide({"job": shape(5)}, nodes, warm=warm).evictions == []


def test_other_work_on_the_cluster_is_planned_around():
    decision = decide({"large": shape(4), "small": shape(2)}, [node("a", 2, external_cpus=1), node("b", 2)])
    assert decision.cold_starts == {"small": on("b", 2)}
    assert "other work" in decision.reasons["large"]


def test_a_node_suits_each_of_its_accelerator_types():
    queue = {name: shape(1, gpus=1, accelerator_type=name) for name in ("A100", "A100-80G", "A10")}
    assert list(decide(queue, [node("a", 8, 8, accelerator="A100 A100-80G")]).cold_starts) == ["A100", "A100-80G"]


def test_a_job_that_needs_the_autoscalers_nodes_and_ours_gets_ours_cleared():
    nodes, at_most = [node("a", 8, 8), node("cpu", 4)], [node("1", 8, 8), node("2", 8, 8)]
    warm, large = {"gpu": on("a", 1, gpus=1), "cpu": on("cpu", 1)}, shape(16, gpus=1)
    assert decide({"large": large}, nodes, warm=warm, policy=Policy(0, at_most)).evictions == ["gpu"]
    assert decide({"large": shape(15, gpus=1)}, nodes, warm=warm, policy=Policy(0, at_most)).evictions == []
    policy, queue = Policy(0, at_most), {"large": large, "small": shape(1, gpus=1)}
    starts = [list(decide(queue, nodes, [on("a", 1, gpus=1)], policy=policy).cold_starts) for _ in range(2)]
    assert starts == [["small"], []]


def test_no_more_is_held_for_such_a_job_than_the_autoscaler_needs():
    policy, queue = Policy(0, [node("1", 8, 8), node("2", 8, 8)]), {"large": shape(14, gpus=1)}
    queue |= {name: shape(1, gpus=1) for name in "xyz"}
    decide({"large": queue["large"], "x": queue["x"]}, [node("a", 8, 8)], policy=policy)
    assert list(decide(queue, [node("a", 8, 8)], policy=policy).cold_starts) == ["x", "y"]


def test_a_capped_owners_jobs_keep_their_order_and_hold_up_nobody_else():
    allowances = {"a": Allowance(Caps(owner="a", cpus=8, gpus=2), cpus=1, gpus=1)}
    queue = {"huge": shape(9), "two": shape(2, gpus=1), "one": shape(1, gpus=1), "cpu": shape(4), "more": shape(1)}
    decision = decide(queue | {"b: gpus": shape(4, gpus=1)}, [node("n", 64, 8)], allowances=allowances)
    assert (list(decision.cold_starts), decision.unmet) == (["cpu", "b: gpus"], {})
    assert "more than a's cap of 8 CPUs" in decision.reasons["huge"]
    assert "under a's cap of 2 GPUs" in decision.reasons["one"]


def test_a_waiting_reason_names_no_other_owners_job():
    policy, arguments = Policy(0), ({"b: large": shape(4), "small": shape(1)}, [node("a", 4)], [on("a", 1)])
    decide(*arguments, policy=policy)
    assert "held for another owner's job" in decide(*arguments, policy=policy).reasons["small"]


def test_the_choice_of_resources_stays_within_the_caps():
    request, nodes = parse_job({"kind": "netcheck", "params": {}}), [node("a", 64, 8)]
    chosen = [
        choose_resources(request, nodes, Caps(owner="a", **caps)) for caps in ({"gpus": 3}, {"gpus": 0, "cpus": 2.5})
    ]
    assert chosen == [shape(3, gpus=1), shape(2)]


clusters = st.lists(st.tuples(st.integers(0, 8), st.integers(0, 2)), min_size=1, max_size=5).map(
    lambda sizes: [node(str(number), *size) for number, size in enumerate(sizes)]
)
shapes = st.builds(shape, st.integers(1, 8), st.sampled_from([0.1, 1, 2]), st.integers(0, 1))


@given(clusters, shapes)
def test_packing_uses_the_fewest_nodes(nodes, wanted):
    def workers_fitting(each):
        by_cpu = int(each.total.cpus / wanted.cpus_per_worker + 1e-9)
        return min(by_cpu, each.total.gpus) if wanted.gpus_per_worker else by_cpu

    subsets = (subset for size in range(1, len(nodes) + 1) for subset in combinations(nodes, size))
    fewest = next((len(subset) for subset in subsets if sum(map(workers_fitting, subset)) >= wanted.workers), None)
    placement = pack(wanted, nodes, {each.id: each.total for each in nodes})
    assert (placement and len(set(placement.nodes))) == fewest


@given(clusters, shapes, st.lists(st.tuples(shapes, st.integers(1, 5)), min_size=1, max_size=6))
def test_under_endless_arrivals_no_node_is_overbooked_and_no_job_starves(nodes, watched, pattern):
    capacity, policy = {each.id: each.total for each in nodes}, Policy(3)
    queue, lasts, running, warm, started = {}, {"watched": 1}, [], {}, {}
    for now in range(60):
        warm |= {object(): placement for end, placement in running if end <= now}
        running = [(end, placement) for end, placement in running if end > now]
        queue[f"job {now}"], lasts[f"job {now}"] = pattern[now % len(pattern)]
        if now == 5:
            queue["watched"] = watched
        decision = decide(queue, nodes, [placement for _, placement in running], warm, policy, now)
        for gang in decision.evictions:
            del warm[gang]
        starts = decision.cold_starts | {job: warm.pop(gang) for job, gang in decision.warm_starts.items()}
        assert starts.keys() | decision.reasons.keys() == queue.keys()
        for job, placement in starts.items():
            assert len(placement.nodes) == queue.pop(job).workers
            running.append((now + lasts[job], placement))
            started[job] = now
        left = subtract(capacity, [*warm.values(), *(placement for _, placement in running)])
        assert all(amount.cpus >= 0 and amount.gpus >= 0 for amount in left.values())
    assert ("watched" in started) == (pack(watched, nodes, capacity) is not None)


@pytest.mark.parametrize(
    ("kind", "asked", "nodes", "expected"),
    [
        ("analyze", {}, [node("a", 64, 8)], shape(1)),
        ("download", {}, [node("a", 64, 8)], shape(4)),
        ("evaluate", {}, [node("a", 2)], shape(2)),
        ("evaluate", {}, [node("a", 64, 2)], shape(2, 8, 1)),
        ("evaluate", {"gpus_per_worker": 0, "cpus_per_worker": 4}, [node("a", 8, 2)], shape(2, 4)),
        ("evaluate", {"workers": 9}, [node("a", 2)], shape(9)),
        ("evaluate", {"accelerator_type": "L4"}, [node("a", 0)], shape(1, gpus=1, accelerator_type="L4")),
    ],
)
def test_resources_left_out_are_chosen_for_the_cluster(kind, asked, nodes, expected):
    params = {
        "analyze": {"model": "timm:x"},
        "download": {"urls": ["x"]},
        "evaluate": {"model": "timm:x", "task": "image-classification", "data": "/x"},
    }
    request = parse_job({"kind": kind, "params": params[kind], "resources": asked})
    assert choose_resources(request, nodes, Caps(owner="a")) == expected


def test_the_policy_loads_neither_ray_nor_the_database():
    code = "import sys, muster_service.policy.admission; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"ray", "sqlalchemy", "muster_service.store", "muster_workers"}.isdisjoint(loaded)
