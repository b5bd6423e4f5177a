"""Muster's work on an accelerator: a GPU if there is one, and otherwise the stand-in. `make gpu` runs these."""

import json
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
import torchvision
import transformers
from safetensors.torch import load_file, save_file

from muster.wire.tasks import BUILT_IN_TASKS
from muster_workers.executor.preloading import ON_DEMAND
from tests.support.accelerator import Accelerator, in_an_executor, memory
from tests.support.loading import devices_as_loaded
from tests.support.models import on_device
from tests.support.needs import missing
from tests.support.site import png
from tests.support.task_examples import ROWS, example_of
from tests.support.tiny_heads import save_whisper
from tests.support.tiny_models import save_language_model

pytestmark = pytest.mark.gpu

CODE = Path(on_device.__file__)
MB = 2**20


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    with closing(Accelerator(tmp_path_factory.mktemp("store"))) as accelerator:
        yield accelerator


@pytest.fixture
def two_gpus(gpu):
    if gpu.count < 2:
        pytest.skip("there is only one GPU")
    return [f"{gpu.type}:0", f"{gpu.type}:1"]


@pytest.fixture
def images(tmp_path):
    """Return the params that classify 100 images of two sizes."""
    cells = [png(number, (8 + number % 2, 8)) for number in range(100)]
    pq.write_table(pa.table({"image": cells, "label": [0, 1] * 50}), tmp_path / "images.parquet")
    return {"task": "image-classification", "data": str(tmp_path / "images.parquet")}


def own(name, **model_args):
    return {"model": f"python:on_device:{name}", "code": str(CODE), "model_args": model_args}


def program(name, **kwargs):
    return {"code": str(CODE), "entrypoint": f"on_device:{name}", "kwargs": kwargs}


def close_to(value):
    if isinstance(value, list):
        return list(map(close_to, value))
    if isinstance(value, dict):
        return {name: close_to(item) for name, item in value.items()}
    return pytest.approx(value, rel=1e-4, abs=1e-4) if isinstance(value, float) else value


def agrees_with_the_cpu(gpu, params, device, kind="evaluate", **options):
    """Run on the CPU and on the device, require the same rows, and return the device's outcome."""
    on_cpu = gpu.succeed(kind, **params).predictions()
    ended = gpu.succeed(kind, **params, device=device, **options)
    assert ended.predictions() == close_to(on_cpu)
    assert ended.result["provenance"]["device"].startswith(gpu.type)
    return ended


@pytest.mark.parametrize("task", BUILT_IN_TASKS)
def test_every_task_gives_the_cpus_values_and_repeats_itself(gpu, tmp_path, task):
    spec = BUILT_IN_TASKS[task]
    if spec.extra and not all(map(find_spec, spec.extra.modules)):
        missing(f"the extra {spec.extra.name} is not installed")
    params, kind = example_of(spec, tmp_path, CODE), spec.kinds[0]
    result = agrees_with_the_cpu(gpu, params, gpu.first, kind).result
    weights = sum(each.nbytes for each in load_file(tmp_path / "model/model.safetensors").values())
    assert (result["samples"], gpu.call(memory, "memory_allocated") >= weights) == (ROWS, True)
    assert (result["provenance"]["deterministic_algorithms"], result["provenance"]["tf32"]) == (True, False)
    again = gpu.succeed(kind, **params, device=gpu.first).result
    assert again["predictions_sha256"] == result["predictions_sha256"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the stand-in has no kernels of its own")
@pytest.mark.parametrize("task", ["image-classification", "text-classification"])
def test_a_full_size_model_repeats_itself_and_agrees_with_the_cpu(gpu, tmp_path, task):
    params = example_of(BUILT_IN_TASKS[task], tmp_path, CODE)
    if task == "text-classification":
        model = transformers.BertForSequenceClassification(transformers.BertConfig(num_hidden_layers=2))
        model.save_pretrained(tmp_path / "model")
    else:
        torch.save(torchvision.models.resnet18(num_classes=7).state_dict(), weights := tmp_path / "weights")
        params |= {"model": "torchvision:resnet18", "weights": str(weights), "model_args": {"num_classes": 7}}

    def scores(**options):
        return [row["score"] for row in gpu.succeed("evaluate", **params, **options).rows("predictions.parquet")]

    on_cpu, on_gpu = scores(), scores(device=gpu.first)
    assert on_gpu == scores(device=gpu.first) == pytest.approx(on_cpu, abs=1e-5)
    assert on_gpu != scores(device=gpu.first, dtype="bfloat16") == pytest.approx(on_cpu, abs=0.02)


def test_whisper_and_image_features_give_the_cpus_values(gpu, tmp_path):
    params = example_of(BUILT_IN_TASKS["image-classification"], tmp_path, CODE)
    agrees_with_the_cpu(
        gpu, params | {"task": "feature-extraction", "columns": {"input": "input"}}, gpu.first, "predict"
    )
    if not all(map(find_spec, (spec := BUILT_IN_TASKS["automatic-speech-recognition"]).extra.modules)):
        missing(f"the extra {spec.extra.name} is not installed")
    save_whisper(tmp_path / "whisper")
    params = example_of(spec, tmp_path / "speech", CODE) | {"model": f"hf:{tmp_path}/whisper", "limit": 4}
    agrees_with_the_cpu(gpu, params, gpu.first)


def test_a_forked_executor_uses_the_device_whatever_was_preloaded(gpu, tmp_path):
    params = example_of(BUILT_IN_TASKS["text-classification"], tmp_path, CODE)
    outcome, is_fork = gpu.call(in_an_executor, gpu.first, "evaluate", params, frozenset(ON_DEMAND))
    expected = gpu.succeed("evaluate", **params, device=gpu.first).result
    assert (outcome.result["predictions_sha256"], is_fork) == (expected["predictions_sha256"], True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the stand-in has no kernels of its own")
def test_a_failed_assertion_in_a_kernel_is_not_blamed_on_the_gpu(gpu, images):
    error, _ = gpu.call(in_an_executor, gpu.first, "evaluate", own("OutOfBounds") | images, frozenset())
    assert (error.code, "device-side assert" in error.message) == ("user_code", True), error


def test_probabilities_are_told_from_logits(gpu, images):
    warnings = agrees_with_the_cpu(gpu, own("Probable") | images, gpu.first).result["warnings"]
    assert "converted to logits" in warnings[-1]


def test_reading_ahead_keeps_each_sample_in_its_unit(gpu, tmp_path):
    params = example_of(BUILT_IN_TASKS["image-classification"], tmp_path, CODE) | {"batch_size": 2, "max_skipped": 3}
    cells = [b"no image" if number in (7, 8, 111) else png(number) for number in range(112)]  # 14 units of 4 batches
    pq.write_table(pa.table({"input": cells, "label": [0, 1] * 56}), params["data"])
    first = agrees_with_the_cpu(gpu, params, gpu.first)
    assert [row["index"] for row in first.rows("skipped.parquet")] == [7, 8, 111]
    # A retry does again only the units that skipped a sample.
    retry = gpu.succeed("evaluate", **params, device=gpu.first, retry_of=first)
    assert retry.result["predictions_sha256"] == first.result["predictions_sha256"]
    assert "(now 1)" in gpu.refuse("evaluate", **params | {"max_skipped": 1}, device=gpu.first)


@pytest.mark.parametrize("task", ["custom", "language-modeling", None], ids=["a KV cache", "tied weights", "a dict"])
def test_a_model_whose_parts_share_state_is_spread_over_two_gpus(gpu, two_gpus, tmp_path, images, task):
    params = example_of(BUILT_IN_TASKS[task], tmp_path, CODE) if task else own("Sharing") | images
    agrees_with_the_cpu(gpu, params, two_gpus)
    assert gpu.call(memory, "memory_allocated", 1) > 0


def test_an_hf_models_weights_go_straight_to_their_gpus(gpu, two_gpus, tmp_path):
    save_language_model(tmp_path)
    own, given = {"model": f"hf:{tmp_path}"}, {"weights": str(tmp_path / "model.safetensors")}
    for params, devices in [(own, two_gpus[:1]), (own, two_gpus), (own | given, two_gpus)]:
        assert gpu.call(devices_as_loaded, params, devices) == set(devices)


def test_an_adapter_on_a_spread_model_agrees_with_the_cpu(gpu, two_gpus, tmp_path):
    import peft

    params = example_of(BUILT_IN_TASKS["language-modeling"], tmp_path, CODE)
    model = transformers.AutoModelForCausalLM.from_pretrained(params["model"].removeprefix("hf:"))
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    agrees_with_the_cpu(gpu, params | {"adapter": str(tmp_path / "adapter")}, two_gpus)


def test_an_exported_program_runs_on_another_device_than_it_was_traced_on(gpu, tmp_path, images):
    sizes = [dict.fromkeys([0, 2, 3], torch.export.Dim.DYNAMIC)]
    exported = torch.export.export(on_device.Ramp(), (torch.ones(2, 3, 8, 8),), dynamic_shapes=sizes)
    torch.export.save(exported, tmp_path / "model.pt2")
    model = {"model": f"exported:{tmp_path}/model.pt2"}
    agrees_with_the_cpu(gpu, model | images, [f"{gpu.type}:{index}" for index in range(min(gpu.count, 2))])
    measured = gpu.succeed("analyze", **model, measure=True, device=gpu.first).result["measured"]
    assert measured["device"].startswith(gpu.type)


def fp8(name, weight):
    """Return a weight's tensors in a checkpoint with a scale for each block of 8 by 8, and their values."""
    stored, scales = (
        (weight * 8).to(torch.float8_e4m3fn),
        2.0 ** -torch.randint(2, 5, [side // 8 for side in weight.shape]),
    )
    return {name: stored, f"{name}_scale_inv": scales}, stored.float() * torch.kron(scales, torch.ones(8, 8))


def mxfp4(name, weight):
    """The same for experts in MXFP4: two E2M1 values in a byte, and a power of two for each 32 values."""
    experts, inputs, outputs = weight.shape
    codes, exponents = (
        torch.randint(16, (experts, outputs, inputs)),
        torch.randint(-4, -1, (experts, outputs, inputs // 32)),
    )
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))
    blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).unflatten(-1, (-1, 16))
    stored = {f"{name}_blocks": blocks.byte(), f"{name}_scales": (exponents + 127).byte()}
    return stored, (values * 2.0 ** exponents.repeat_interleave(32, -1)).mT


@pytest.mark.parametrize(
    ("architecture", "quantize", "endings", "settings"),
    [
        ("LlamaForCausalLM", fp8, "proj.weight", {"weight_block_size": [8, 8]}),
        ("GptOssForCausalLM", mxfp4, ("gate_up_proj", "down_proj"), {}),
    ],
    ids=["fp8", "mxfp4"],
)
def test_a_quantized_checkpoint_scores_as_its_values_do(gpu, tmp_path, architecture, quantize, endings, settings):
    params = example_of(BUILT_IN_TASKS["language-modeling"], tmp_path, CODE)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_key_value_heads": 2}
    sizes |= {"head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 1}
    save_language_model(folder := tmp_path / "model", getattr(transformers, architecture), **sizes)
    plain, stored = load_file(folder / "model.safetensors"), {}
    for name, weight in plain.items():
        parts, plain[name] = quantize(name, weight) if name.endswith(endings) else ({name: weight}, weight)
        stored |= parts
    assert len(stored) > len(plain)
    save_file({name: each.contiguous() for name, each in plain.items()}, folder / "model.safetensors")
    expected = gpu.succeed("evaluate", **params).result["metrics"]
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": quantize.__name__} | settings
    (folder / "config.json").write_text(json.dumps(config))
    assert gpu.succeed("evaluate", **params, device=gpu.first).result["metrics"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("task_args", "recorded", "warned"),
    [
        ({}, (True, False), []),
        ({"hurries": True}, (False, True), ["Another", "Your"]),
        ({"unpools": True}, (False, False), ["Another"]),
    ],
    ids=["in its factory", "in each call", "by an operator"],
)
def test_a_users_code_cannot_give_up_determinism_or_float32_unseen(gpu, images, task_args, recorded, warned):
    params = images | own("hurried_settings") | {"task": "custom", "entrypoint": "on_device:settings_in_model"}
    result = gpu.succeed("evaluate", **params, task_args=task_args, device=gpu.first).result
    assert result["metrics"] == {"tf32": 0, "benchmark": 0, "deterministic": 1}
    assert (result["provenance"]["deterministic_algorithms"], result["provenance"]["tf32"]) == recorded
    assert [each.split()[0] for each in result["warnings"]] == warned


def test_each_job_gets_the_memory_that_the_cached_model_held(gpu, images):
    def evaluate(megabytes, **options):
        gpu.succeed("evaluate", **images | own("Heavy", megabytes=megabytes), limit=2, device=gpu.first, **options)
        assert gpu.call(memory, "memory_allocated") > megabytes * MB

    evaluate(1)  # A GPU's libraries take their workspaces.
    with gpu.with_memory(96 * MB):
        idle = gpu.call(memory, "memory_reserved")
        evaluate(60)
        evaluate(61, warm=True)
        inputs = {"inputs": [{"shape": [4, 3, 8, 8]}], "device": gpu.first, "warm": True}
        heavy = own("Heavy", megabytes=62, floats_for_each_image=MB // 4)
        measured = gpu.succeed("analyze", **heavy, **inputs, measure=True).result["measured"]
        assert (62 + 4) * MB < measured["peak_memory_bytes"] < (62 + 8) * MB
        for kind, params in {"check": own("Ramp") | inputs, "netcheck": {"sizes": [4], "warm": True}}.items():
            evaluate(63, warm=True)
            gpu.succeed(kind, **params | {"device": gpu.first})
            assert gpu.call(memory, "memory_reserved") < idle + 30 * MB


def test_running_out_of_a_gpus_memory_names_a_batch_size(gpu, images):
    params = images | own("Heavy", megabytes=1, floats_for_each_image=4 * MB)
    with gpu.with_memory(150 * MB):
        assert "try `batch_size` 20" in gpu.refuse(
            "evaluate", "out_of_memory", **params, batch_size=40, device=gpu.first
        )


@pytest.mark.parametrize("kind", ["analyze", "check"])
def test_a_model_is_examined_as_on_a_cpu_rank(gpu, kind):
    params = own("Sharing") | {"inputs": [{"shape": [2, 3, 8, 8]}]}
    assert gpu.succeed(kind, **params, device=gpu.first).result == gpu.succeed(kind, **params).result


def test_a_gpu_rank_forms_a_group_of_its_back_end_for_each_job(gpu):
    for _ in range(3):
        assert gpu.succeed("netcheck", device=gpu.first, sizes=[2**20], iterations=2).result["correct"]
        assert ("cuda:nccl" if gpu.is_real else "standin:standin_ccl") in gpu.call(dist.get_backend_config)


def test_every_collective_is_right_between_two_gpus(gpu, two_gpus):
    result = gpu.succeed("netcheck", ranks=2, device=gpu.of_rank, sizes=[4, 2**20], iterations=2, warmup=1).result
    assert (result["correct"], len(result["measurements"])) == (True, 14)


def test_a_tensor_in_the_wrong_place_raises(gpu):
    [errors] = gpu.succeed("run", **program("mistakes"), device=gpu.first).result["returns"]
    assert errors == ["RuntimeError", "TypeError", "RuntimeError", *["RuntimeError"] * (gpu.count > 1)]


def test_the_rank_library_takes_tensors_on_the_device(gpu):
    count = min(gpu.count, 2)
    ended = gpu.succeed("run", ranks=count, **program("library"), device=gpu.of_rank)
    floats, longs = [rank + 1.0 for rank in range(count)], [2**61 + rank for rank in range(count)]
    ops = {"sum": sum, "mean": lambda values: sum(values) / count, "min": min, "max": max}
    assert ended.result["returns"] == [
        {
            "devices": [f"{gpu.type}:{rank}"],
            "reduced": {
                name: {"float": [op(floats)], "half": [op(floats)], "long": [op(longs)]} for name, op in ops.items()
            },
            "beside a number": sum(floats[1:]),
            "joined": [1.0, 2.0, 2.0][: 2 * count - 1],
            "gradient": [count] * (rank + 1),
            "averaged": [[sum(floats) / count]],
            "ranks": list(range(count)),
        }
        for rank in range(count)
    ]


def test_the_profiler_times_blocking_and_asynchronous_calls(gpu):
    ended = gpu.succeed("run", **program("all_reduces"), profile=True, device=gpu.first)
    sites = ended.result["communication"]["sites"]
    assert [(site["bytes"], site["seconds"] > 0) for site in sites] == [(2**22, True)] * 2


def test_the_profiler_gives_the_devices_time_of_queued_and_coalesced_calls(gpu, two_gpus):
    calls = program("timed_calls", floats=2**26 if gpu.is_real else 4)
    ended = gpu.succeed("run", ranks=2, **calls, profile=True, device=gpu.of_rank)
    clock = ended.result["returns"][0]
    spent = dict.fromkeys(["all_reduce", "send", "recv"], 0)
    for site in ended.result["communication"]["sites"]:
        if site["op"] in spent and site["bytes"] > 4:  # not the barrier
            spent[site["op"]] += site["seconds"] + site["waiting_s"]
    least = clock if gpu.is_real else {"all_reduce": 100 * 0.01, "exchange": 20 * 0.01}
    for op, phase in {"all_reduce": "all_reduce", "send": "exchange", "recv": "exchange"}.items():
        assert (0.5 if gpu.is_real else 0.99) * least[phase] <= spent[op] <= 1.01 * clock[phase], op
