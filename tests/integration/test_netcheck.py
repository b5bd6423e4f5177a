import pytest
import torch.distributed as dist


@pytest.mark.parametrize("count", [1, 3])
def test_bandwidths_follow_nccl_tests(ranks, count):
    ended = ranks.succeed("netcheck", ranks=count, sizes=[4, 4096], iterations=3)
    assert (ended.result["correct"], sum(ended.done_by_rank)) == (True, 6)
    for size, measured in zip([4, 4096], ended.result["measurements"], strict=True):
        assert (measured["op"], measured["bytes"]) == ("all_reduce", size)
        assert measured["algorithm_gb_per_s"] == pytest.approx(size / measured["seconds"] / 1e9)
        assert measured["bus_gb_per_s"] == pytest.approx(measured["algorithm_gb_per_s"] * 2 * (count - 1) / count)


def test_a_wrong_sum_fails_the_job(ranks, monkeypatch):
    all_reduce = dist.all_reduce
    monkeypatch.setattr(dist, "all_reduce", lambda tensor: all_reduce(tensor.add_(1)))
    ended = ranks.run("netcheck", ranks=2, sizes=[4])
    assert (ended.result["correct"], ended.error.code) == (False, "check_failed")
