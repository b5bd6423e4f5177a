"""Models, custom tasks and programs for the tests on an accelerator."""

import collections

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

from muster_workers import rank

WIDTH = 64


def continued(model, batch):
    """Generate with a KV cache, which all the blocks share."""
    assert not model.use_kernels, "the model may run code from the hub"
    tokens = model.preprocess(batch["text"], padding=True, padding_side="left", return_tensors="pt").to(model.device)
    inputs = {name: tokens[name][:, -8:] for name in ("input_ids", "attention_mask")}
    made = model.generate(
        **inputs, max_new_tokens=3, min_new_tokens=3, output_logits=True, return_dict_in_generate=True, pad_token_id=0
    )
    return {"last": made.sequences[:, -1], "best": list(made.logits[-1].amax(dim=1)), "tokens": made.sequences}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, shared, outputs):
        shared["sum"] = shared.get("sum", 0) + (y := self.linear(x).tanh())
        shared["in place"] += y
        shared["each"].append(y)
        outputs.append(y)
        return y


class Sharing(nn.Module):
    """Its blocks add to a dict and a list, and the code between them mixes their outputs with tensors of its own."""

    def __init__(self):
        super().__init__()
        self.first, self.shift = nn.Conv2d(3, WIDTH, 1), nn.Parameter(torch.randn(WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(6))

    def forward(self, images):
        x = self.first(images).mean(dim=(2, 3))
        shared, outputs = collections.defaultdict(list, {"in place": torch.zeros_like(x)}), []
        for block in self.blocks:
            x = x + self.shift * block(x, shared, outputs)
        return (x + shared["sum"] + shared["in place"] + sum(shared["each"] + outputs))[:, :2]


class Ramp(nn.Module):
    """It makes a tensor as it runs, so its exported program names a device."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 2, 1)

    def forward(self, images):
        return self.first(images).mean(dim=(2, 3)) + torch.arange(2, device=images.device)


class Probable(Ramp):
    def forward(self, images):
        return super().forward(images).softmax(dim=1)


class OutOfBounds(Ramp):
    def forward(self, images):
        return super().forward(images)[:, torch.tensor([0, 2], device=images.device)]


class Heavy(Ramp):
    def __init__(self, megabytes, floats_for_each_image=1):
        super().__init__()
        self.ballast, self._floats = nn.Parameter(torch.empty(megabytes * 2**18)), floats_for_each_image
        self.itself = lambda: self  # a cycle, as hooks make them

    def forward(self, images):
        return super().forward(images) + images.new_zeros(len(images), self._floats)[:, :1]


def settings():
    precisions = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision
    return {
        "tf32": "tf32" in precisions,
        "benchmark": torch.backends.cudnn.benchmark,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


def hurry():
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = True
    torch.set_deterministic_debug_mode("default")


class Settings(nn.Module):
    def forward(self):
        return settings()


def hurried_settings():
    hurry()
    return Settings()


def settings_in_model(model, batch, hurries=False, unpools=False):
    if hurries:
        hurry()
    if unpools:
        ones = torch.ones(1, 1, 1, device=rank.device())
        nn.functional.max_unpool1d(ones, ones.long(), 2)
    return {name: [value] * len(batch["image"]) for name, value in model().items()}


def library():
    device, me = rank.device(), rank.rank()
    mine = torch.full([me + 1], me + 1.0, device=device, requires_grad=True)
    with rank.Timer():
        (joined := rank.gather_tensors(mine)).sum().backward()
    rank.barrier()
    values = {"float": mine[:1], "half": mine[:1].half(), "long": torch.tensor([2**61 + me], device=device)}
    reduced = {op: rank.all_reduce(values, op) for op in ("sum", "mean", "min", "max")}
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).to(device))
    model(mine[:1].detach()).backward()
    rank.save_checkpoint(model.module.weight.grad, name=f"rank-{me}")
    rank.save_artifact(f"image-{me}", torch.ones(3, 2, 2, device=device))
    rank.log(loss=joined.sum(), step=1)
    return {
        "devices": sorted({str(each.device) for each in (joined, mine.grad, *reduced["mean"].values())}),
        "reduced": reduced,
        "beside a number": float(rank.all_reduce(mine[0] if me else 0)),
        "joined": load_file(rank.save_artifact(f"joined-{me}", joined))["tensor"],
        "gradient": mine.grad,
        "averaged": rank.load_checkpoint(name=f"rank-{me}").numpy(),
        "ranks": rank.gather(me, group=rank.expert_grid(1).get_group("replica")),
    }


def timed_calls(floats):
    """Return the seconds of each kind of call by a synchronised clock. On the stand-in, each call takes 10 ms."""
    out, into = (torch.zeros(floats, device=rank.device()) for _ in range(2))
    peer = 1 - rank.rank()

    def exchange():
        return dist.batch_isend_irecv([dist.P2POp(dist.isend, out, peer), dist.P2POp(dist.irecv, into, peer)])

    if rank.device().type != "cuda":
        from stand_in_accelerator import collectives

        collectives.seconds_per_call = 0.01
    rank.barrier()
    with rank.Timer() as reducing:
        for _ in range(100):
            dist.all_reduce(out)
    with rank.Timer() as exchanging:
        for _ in range(10):
            for work in [dist.broadcast(torch.zeros(1), 0, async_op=True), *exchange(), *exchange()]:
                work.wait()
    return {"all_reduce": reducing.seconds, "exchange": exchanging.seconds}


def all_reduces():
    dist.all_reduce(torch.ones(2**20, device=rank.device()))
    dist.all_reduce(torch.ones(2**20, device=rank.device()), async_op=True).wait()


def mistakes():
    """Return the errors that a GPU raises for tensors in the wrong place."""
    errors, ones = [], torch.ones(2, device=rank.device())
    wrong = [lambda: ones + torch.ones(2), ones.numpy, lambda: torch.ones(3)[ones.long()]]
    for call in wrong + [lambda: ones + ones.to(f"{ones.device.type}:1")] * (torch.accelerator.device_count() > 1):
        try:
            errors.append(repr(call()))
        except (RuntimeError, TypeError) as error:
            errors.append(type(error).__name__)
    return errors
