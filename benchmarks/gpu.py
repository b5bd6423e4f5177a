"""Muster's work on GPUs, without Ray, each part beside plain torch. Without a GPU it runs small, on the stand-in."""

import io
import os
import statistics
import sys
import tarfile
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torchvision
from PIL import Image

from benchmarks.measuring import meets, timed
from benchmarks.quiet_ranks import QuietRanks
from muster_workers import rank
from muster_workers.models.pytorch.determinism import deterministically, forbid_tf32
from muster_workers.profiling.recorder import Recorder
from tests.support import stand_in

IS_REAL = torch.cuda.is_available()
TYPE, RANKS = ("cuda", torch.cuda.device_count()) if IS_REAL else (stand_in.DEVICE_TYPE, 2)
DEVICE, RANK_DEVICE = f"{TYPE}:0", f"{TYPE}:{{rank}}"
MODEL, IMAGES, BATCH, BYTES = ("resnet50", 16384, 64, 2**28) if IS_REAL else ("resnet18", 32, 4, 2**20)
# The second leaves the least time to decode an image, and the third the most.
EVALUATED = [(MODEL, "float32"), (MODEL, "bfloat16"), ("resnet152", "float32")] if IS_REAL else [(MODEL, "float32")]
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.02}
SHARDS = 8
THREADS = min(len(os.sched_getaffinity(0)), 16)


def forming_groups(ranks):
    tiny = {"ops": ["all_reduce"], "sizes": [4], "iterations": 1, "warmup": 0}
    seconds = [timed(ranks.succeed, "netcheck", ranks=RANKS, device=RANK_DEVICE, **tiny) for _ in range(4)]
    print(
        f"A new group of {RANKS} with one all-reduce: {seconds[0]:.2f} s, then {statistics.median(seconds[1:]):.3f} s"
    )


def collectives(ranks):
    """Print each collective's speed, and return whether its values are right. With one GPU the speeds mean nothing."""
    result = ranks.succeed("netcheck", ranks=RANKS, device=RANK_DEVICE, sizes=[BYTES]).result
    for each in result["measurements"]:
        print(f"{each['op']:16}{each['seconds'] * 1000:8.2f} ms{each['bus_gb_per_s']:8.1f} GB/s on the bus")
    return result["correct"]


def write_shards(folder):
    """Write WebDataset tars of JPEGs of ImageNet's usual size, and return each image's file, offset and size."""
    pictures, places = [], []
    for seed in range(64):
        coarse = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
        Image.fromarray(coarse).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
        pictures.append(file.getvalue())
    folder.mkdir()
    for shard, numbers in enumerate(np.split(np.arange(IMAGES), SHARDS)):
        with tarfile.open(path := folder / f"{shard}.tar", "w") as tar:
            for number in numbers:
                for suffix, content in {"jpg": pictures[number % 64], "cls": b"%d" % (number % 2)}.items():
                    (member := tarfile.TarInfo(f"{number:06}.{suffix}")).size = len(content)
                    tar.addfile(member, io.BytesIO(content))
        with tarfile.open(path) as tar:
            places += [(path, each.offset_data, each.size) for each in tar if each.name.endswith(".jpg")]
    return places


class ShardImages(torch.utils.data.Dataset):
    def __init__(self, places, transform):
        self._places, self._transform = places, transform

    def __len__(self):
        return len(self._places)

    def __getitem__(self, index):
        path, offset, size = self._places[index]
        with path.open("rb") as file:
            return self._transform(Image.open(io.BytesIO(os.pread(file.fileno(), size, offset))).convert("RGB"))


def rate_on(model, batches, dtype):
    """Return the model's images a second after the first batch, with the settings that an evaluation has."""
    batches = (each.to(DEVICE, non_blocking=True).to(dtype, memory_format=torch.channels_last) for each in batches)
    with torch.inference_mode(), deterministically(runs_user_code=False):
        model(next(batches))
        with rank.Timer(device=torch.device(DEVICE)) as timer:
            images = len(torch.cat([model(batch).argmax(1) for batch in batches]).cpu())
    return images / timer.seconds


def evaluation(ranks, folder, places, name, dtype_name):
    torch.manual_seed(0)
    model = torchvision.models.get_model(name, num_classes=2, zero_init_residual=True).eval()
    torch.save(model.state_dict(), weights := folder / name)
    params = {"model": f"torchvision:{name}", "model_args": {"num_classes": 2}, "weights": str(weights)}
    params |= {"task": "image-classification", "data": str(folder / "shards"), "batch_size": BATCH}

    def scores(ended):
        return np.array([row["score"] for row in ended.rows("predictions.parquet")[:BATCH]])

    on_cpu = scores(ranks.succeed("evaluate", **params, limit=BATCH))
    params |= {"dtype": dtype_name, "device": DEVICE}
    distance = abs(scores(ranks.succeed("evaluate", **params, limit=BATCH)) - on_cpu).max()
    # By the wall's clock, so that planning, commits and the merge count. Only the cost of a one-batch job is left out.
    fixed_s = timed(ranks.succeed, "evaluate", **params, limit=BATCH, warm=True)
    started = time.perf_counter()
    scoring = ranks.succeed("evaluate", **params, warm=True).result["samples_per_s"]
    ours = (IMAGES - BATCH) / (time.perf_counter() - started - fixed_s)

    model.to(DEVICE, dtype := getattr(torch, dtype_name), memory_format=torch.channels_last)
    ready = torch.rand(BATCH, 3, 224, 224).to(DEVICE, dtype, memory_format=torch.channels_last)
    own = rate_on(model, [ready] * (IMAGES // BATCH // 2), dtype)
    images = ShardImages(places, torchvision.models.get_model_weights(name).DEFAULT.transforms())
    plain = rate_on(model, torch.utils.data.DataLoader(images, BATCH, num_workers=THREADS, pin_memory=True), dtype)
    print(
        f"{name} in {dtype_name}, images a second: {ours:,.0f} from shards ({scoring:,.0f} while scoring), "
        f"{plain:,.0f} in a DataLoader loop, {own:,.0f} on ready tensors"
    )
    yield meets("  a score's distance from the CPU's", distance, most=TOLERANCES[dtype_name])
    if IS_REAL:
        yield meets("  the share of the model's own rate", ours / own, least=0.9)


def seconds_on_device(action):
    with rank.Timer(device=torch.device(DEVICE)) as timer:
        action()
    return timer.seconds


def measuring(ranks):
    ended = ranks.succeed("analyze", model=f"torchvision:{MODEL}", batch_size=BATCH, measure=True, device=DEVICE)
    model, batch = torchvision.models.get_model(MODEL).eval().to(DEVICE), torch.rand(BATCH, 3, 224, 224, device=DEVICE)
    forbid_tf32()
    with torch.inference_mode():
        plain = statistics.median(seconds_on_device(lambda: model(batch)) for _ in range(15))
    ours = ended.result["measured"]["latency_ms"]["p50"] / 1000
    print(
        f"`measure`: {ours * 1000:.2f} ms a batch, {ours / plain:.2f} times a synchronised clock's {plain * 1000:.2f}"
    )


def profiling():
    """Check the profiler on the last job's group against a synchronised clock, which also counts Python's time."""
    tensor = torch.ones(BYTES // 4, device=DEVICE)
    dist.all_reduce(tensor)
    with Recorder(1) as recorder:
        plain = sum(seconds_on_device(lambda: dist.all_reduce(tensor)) for _ in range(20))
    recorded = sum(call.seconds for call in recorder.recording().calls)
    return meets("the profiler's time for 20 all-reduces over a synchronised clock's", recorded / plain, most=1)


def main():
    if not IS_REAL:
        if not hasattr(torch, stand_in.DEVICE_TYPE):
            variables = os.environ | stand_in.environment() | {"CUDA_VISIBLE_DEVICES": "0,1"}
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)
        print("There is no GPU, so this runs small on the stand-in. Its speeds say nothing about a GPU's.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "store").mkdir()
        with closing(QuietRanks(folder / "store", THREADS, model_cache_bytes=10**9)) as ranks:
            forming_groups(ranks)
            verdicts, places = [collectives(ranks)], write_shards(folder / "shards")
            for model, dtype in EVALUATED:
                verdicts += evaluation(ranks, folder, places, model, dtype)
            measuring(ranks)
            return all([*verdicts, profiling()])


if __name__ == "__main__":
    sys.exit(not main())
