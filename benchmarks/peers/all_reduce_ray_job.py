"""One all-reduce on two Ray tasks, as the entry point of a Ray job."""

import tempfile

import ray


@ray.remote(num_cpus=1)
def rank_main(rank, folder):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    value = torch.ones(1)
    dist.all_reduce(value)
    return value.item()


with tempfile.TemporaryDirectory() as folder:
    assert ray.get([rank_main.remote(rank, folder) for rank in range(2)]) == [2, 2]
