import json
import shutil

import pytest
import torchvision
import transformers

from tests.support.jobs import MODELS
from tests.support.needs import hub_model, public_data


@pytest.fixture(scope="module")
def truth():
    models = json.loads(public_data("analysis-truth.json").read_text())["models"]
    return {name: (model["macs"], model["params"]) for name, model in models.items()}


def counts(ended):
    assert ended.result["complete"]
    return ended.result["macs"], ended.result["parameters"]["total"]


def net(factory, *shapes, **model_args):
    params = {"model": f"python:nets:{factory}", "code": str(MODELS / "nets.py"), "model_args": model_args}
    return params | ({"inputs": [{"shape": shape} for shape in shapes]} if shapes else {})


@pytest.mark.parametrize(
    "model", ["torchvision:vit_b_16", "torchvision:swin_t", "torchvision:mobilenet_v3_large", "timm:resnet50.a1_in1k"]
)
def test_vision_models_match_their_formulas(ranks, truth, model):
    assert counts(ranks.succeed("analyze", model=model)) == truth[model.partition(":")[2].partition(".")[0]]


@pytest.mark.parametrize(
    ("name", "repo", "model_args"),
    [
        ("gpt2", "openai-community/gpt2", {}),
        ("t5", "google-t5/t5-small", {}),
        ("bert", "google-bert/bert-base-uncased", {"architectures": ["BertModel"]}),
    ],
)
def test_hub_models_match_their_formulas(ranks, truth, name, repo, model_args):
    ended = ranks.succeed("analyze", model=hub_model(repo), model_args=model_args)
    assert counts(ended) == truth[name]
    assert 0.9 < ended.result["fvcore"]["total"] / ended.result["macs"] < 1  # it misses fused attention
    assert len(ended.result["revision"]) == 40


def test_a_model_far_larger_than_memory_is_counted_from_its_config(ranks, truth, tmp_path):
    transformers.MixtralConfig(architectures=["MixtralForCausalLM"]).save_pretrained(tmp_path)
    ended = ranks.succeed("analyze", model=f"hf:{tmp_path}", sequence_length=2048)
    assert counts(ended) == truth["mixtral8x7b"]
    assert ended.result["fvcore"] is None
    assert "too large" in ended.result["fvcore_skipped"]


@pytest.mark.parametrize(
    ("params", "macs"),
    [
        (net("layer", name="Linear", args=[784, 512]), 784 * 512),
        (net("layer", name="Linear", args=[784, 512]) | {"batch_size": 3}, 3 * 784 * 512),
        (net("layer", [5, 3, 10], name="LSTM", args=[10, 20]), 15 * 4 * 20 * 30),
        (net("layer", [1, 64, 56, 56], name="ConvTranspose2d", args=[64, 32, 4, 2, 1]), 56 * 56 * 64 * 32 * 16),
        (net("layer", [1, 8, 10, 10], name="Conv2d", args=[8, 16, 3], groups=4), 64 * 16 * 2 * 9),
        (net("Inferring", [3, 64], in_features=64, out_features=32), 2 * 3 * 64 * 32),
        (net("Attention", *[[1, 12, 64, 64]] * 3), 2 * 12 * 64**3),
        (net("encoder"), 6 * (4 * 128 * 512**2 + 2 * 128 * 512 * 2048 + 2 * 128**2 * 512)),
    ],
)
def test_layers_match_their_formulas(ranks, params, macs):
    result = ranks.succeed("analyze", **params).result
    assert (result["macs"], result["flops"], result["complete"]) == (macs, 2 * macs, True)


def test_fvcore_is_skipped_where_activations_would_not_fit(ranks):
    result = ranks.succeed("analyze", **net("layer", [100_000, 1], name="Linear", args=[1, 100_000])).result
    assert (result["macs"], result["fvcore"]) == (10**10, None)


@pytest.mark.parametrize(("name", "revision"), [("googlenet", "DEFAULT"), ("vit_b_16", "IMAGENET1K_SWAG_E2E_V1")])
def test_torchvision_models_are_built_as_their_weights_were_published(ranks, name, revision):
    published = torchvision.models.get_model_weights(name)[revision].meta
    macs, parameters = counts(ranks.succeed("analyze", model=f"torchvision:{name}", revision=revision))
    assert (round(macs / 1e9, 3), parameters) == (published["_ops"], published["num_params"])


def test_a_model_that_needs_values_runs_on_real_tensors_and_says_so(ranks):
    result = ranks.succeed("analyze", **net("Branching", [5, 3, 10])).result
    assert (result["macs"], result["complete"]) == (36_000 + 2 * 5 * 3 * 3 * 20, True)
    assert "real tensors" in result["warnings"][0]


def test_an_operator_without_a_rule_is_named(ranks):
    result = ranks.succeed("analyze", **net("Secretive", [4, 4])).result
    assert (result["uncounted_ops"], result["complete"]) == ({"muster_tests.secret_product": 1}, False)


def test_the_artifacts_break_the_count_down(ranks):
    ended = ranks.succeed("analyze", ranks=2, **net("cnn", [1, 3, 8, 8]))
    conv, linear = 36 * 4 * 27, 16 * 7
    assert ended.result["parameters"] == {"total": 239, "trainable": 239, "buffers": 9, "normalization": 8}
    rows = {row["name"]: (row["type"], row["macs"], row["own_macs"]) for row in ended.rows("modules.parquet")}
    assert (rows[""], rows["0"]) == (("Sequential", conv + linear, 0), ("Conv2d", conv, conv))
    assert ended.result["fvcore"]["total"] == conv + linear + 2 * 144 + 144  # with its batch norm and pooling
    assert b"#flops" in ended.read("flop_table.txt")
    assert b"Conv2d" in ended.read("flop_tree.txt")


def test_code_comes_as_a_folder_a_zip_or_a_url(ranks, site, tmp_path):
    zipped = shutil.make_archive(str(tmp_path / "code"), "zip", MODELS.parent, MODELS.name)
    for code in (str(MODELS), zipped, site.add("nets.py", (MODELS / "nets.py").read_bytes())):
        assert counts(ranks.succeed("analyze", **net("cnn", [1, 3, 8, 8]) | {"code": code})) == (4000, 239)


@pytest.mark.parametrize(
    ("params", "code", "words"),
    [
        ({"model": "torchvision:resnet5"}, "bad_input", "did you mean 'resnet50'?"),
        ({"model": "timm:resnet50.a1_in1"}, "bad_input", "did you mean 'resnet50.a1_in1k'?"),
        ({"model": "hf:/no/such/folder"}, "bad_input", "/no/such/folder/config.json"),
        ({"model": "torchvision:resnet18", "model_args": {"clases": 3}}, "bad_input", "clases"),
        ({"model": "torchvision:resnet18", "inputs": [{"shape": [1, 5, 8, 8]}]}, "bad_input", "float32[1, 5, 8, 8]"),
        (net("cnm"), "bad_input", "did you mean 'cnn'?"),
        (net("cnn") | {"model": "python:net:cnn"}, "bad_input", "did you mean 'nets'?"),
        (net("cnn") | {"code": "/no/such.py"}, "bad_input", "/no/such.py"),
        (net("Attention"), "bad_input", "give `inputs`"),
        (net("not_a_module"), "user_code", "not str"),
        (net("layer", name="Nothing", args=[]), "user_code", "AttributeError"),
    ],
)
def test_bad_input_is_named(ranks, params, code, words):
    assert words in ranks.refuse("analyze", code, **params)


def test_a_misspelt_config_override_or_architecture_is_not_ignored(ranks, tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    assert "'num_hidden_layers'?" in ranks.refuse("analyze", model=f"hf:{tmp_path}", model_args={"num_hiden_layers": 1})
    misspelt = {"architectures": ["BERTForMaskedLM"]}
    assert "'BertForMaskedLM'?" in ranks.refuse("analyze", model=f"hf:{tmp_path}", model_args=misspelt)
