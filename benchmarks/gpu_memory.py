"""`analyze`'s memory estimates beside the peaks that a GPU's allocator reports. It needs a GPU of 40 GB."""

import gc
import sys
import tempfile
from contextlib import closing, nullcontext
from functools import partial

import peft
import torch
import torchvision
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from benchmarks.measuring import meets
from benchmarks.quiet_ranks import QuietRanks
from tests.support.tiny_models import LLAMA_1B

SMALL_GPU_GB = 24
CONFIGS = {
    "bert": (transformers.AutoModelForMaskedLM, transformers.BertConfig(architectures=["BertForMaskedLM"])),
    "llama": (
        transformers.AutoModelForCausalLM,
        transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **LLAMA_1B),
    ),
}
BLOCKS = ("Bottleneck", "EncoderBlock", "BertLayer", "LlamaDecoderLayer")
MODELS = {
    "resnet50": {"batch_size": 64},
    "vit_b_16": {"batch_size": 64},
    "bert": {"batch_size": 32, "sequence_length": 256},
    "llama": {"batch_size": 4, "sequence_length": 1024, "dtype": "bfloat16", "new_tokens": 16},
}
TRAINING = [{}, {"autocast": "bfloat16"}, {"activation_checkpointing": True}, {"lora_rank": 16}]


def built(name, dtype="float32", **_):
    with torch.device("cuda"):
        if name not in CONFIGS:
            return torchvision.models.get_model(name)
        auto_class, config = CONFIGS[name]
        return auto_class.from_config(config, dtype=getattr(torch, dtype))


def batch_of(batch_size, sequence_length=None, **_):
    if sequence_length:
        return torch.randint(1000, 2000, (batch_size, sequence_length), device="cuda")
    return torch.rand(batch_size, 3, 224, 224, device="cuda")


def infer(name, new_tokens=0, **params):
    model, inputs = built(name, **params).eval(), batch_of(**params)
    with torch.no_grad():
        if new_tokens:
            model.generate(inputs, max_new_tokens=new_tokens, min_new_tokens=new_tokens, pad_token_id=0)
        else:
            model(inputs)


def train(name, autocast=None, activation_checkpointing=False, lora_rank=None, **params):
    model, inputs = built(name, **params).train(), batch_of(**params)
    if lora_rank:
        model = peft.get_peft_model(model, peft.LoraConfig(r=lora_rank, target_modules="all-linear")).get_base_model()
    if activation_checkpointing:
        apply_activation_checkpointing(model, check_fn=lambda each: type(each).__name__ in BLOCKS)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad])
    for _ in range(2):
        with torch.autocast("cuda", getattr(torch, autocast)) if autocast else nullcontext():
            if name in CONFIGS:
                loss = model(inputs, labels=inputs, use_cache=False).loss
            else:
                loss = torch.nn.functional.cross_entropy(model(inputs), inputs.new_zeros(len(inputs), dtype=int))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def peak_of(work, limit_bytes=None):
    """Return the most bytes that the work's tensors take at once, or None if it runs out of memory."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1] if limit_bytes else 1.0)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    try:
        work()
    except torch.OutOfMemoryError:
        return None
    return torch.cuda.max_memory_allocated() - before


def context_bytes():
    """Return what this process takes of an otherwise idle GPU beside its allocator's blocks."""
    peak_of(partial(train, "resnet50", batch_size=2))
    peak_of(partial(train, "bert", autocast="bfloat16", batch_size=2, sequence_length=8))
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def cases(name):
    yield "inference", infer, {}
    for options in TRAINING:
        if name in CONFIGS or "lora_rank" not in options:
            yield "fine_tuning", train, options | {"freeze_fraction": 0}


def main():
    if not torch.cuda.is_available():
        print("There is no GPU, so nothing was compared.")
        return True
    print(f"The CUDA context and its kernels take {(context := context_bytes()) / 1e9:.2f} GB")
    ratios, too_large = [], 0
    with tempfile.TemporaryDirectory() as folder, closing(QuietRanks(folder)) as ranks:
        for name, (_, config) in CONFIGS.items():
            config.save_pretrained(f"{folder}/{name}")
        for name, params in MODELS.items():
            model = f"hf:{folder}/{name}" if name in CONFIGS else f"torchvision:{name}"
            for part, work, options in cases(name):
                ended = ranks.succeed("analyze", model=model, gpu={"memory_gb": SMALL_GPU_GB}, **params, **options)
                estimate, real = ended.result[part], partial(work, name, **params, **options)
                ratios.append(estimate["peak_bytes"] / (peak := peak_of(real)))
                largest = estimate["max_batch_size"]
                used = peak_of(partial(real, batch_size=max(largest, 1)), SMALL_GPU_GB * 1e9 - context)
                too_large += bool(largest and not used)
                outcome = f"takes {used / 1e9:.1f} GB" if used else "RUNS OUT OF MEMORY"
                what = " ".join([name, part, *options.keys() - {"freeze_fraction"}])
                print(f"{what:48}{ratios[-1]:.3f} times {peak / 1e9:5.2f} GB; a batch of {largest} {outcome}")
    return all(
        [
            meets("the lowest ratio", min(ratios), least=0.9),
            meets("the highest", max(ratios), most=1.25),
            meets(f"largest batches that do not fit in {SMALL_GPU_GB} GB", too_large, most=0),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
