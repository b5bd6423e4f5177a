"""Vectors must be those of sentence-transformers, timm, torchvision and transformers."""

import json

import numpy as np
import peft
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from scipy import stats
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support.generators import save_generator, write_rows
from tests.support.site import png
from tests.support.tiny_heads import save_bert
from tests.support.tiny_models import CONFIGS, save_language_model, tiny

TEXTS = ["a", "Q b c", "", "the cat sat on the mat, and then it slept for a long while", "d e f g"]


def save_sentence_model(
    folder, save=save_bert, *, pooling="mean", then=(), include_prompt=True, transformer=None, **usage
):
    save(folder / "base")
    first = modules.Transformer(str(folder / "base"), **transformer or {})
    layers = [first, modules.Pooling(16, pooling, include_prompt), *then]
    (model := SentenceTransformer(modules=layers, device="cpu", **usage)).save(
        str(folder / "model"), create_model_card=False
    )
    return model


def embedded(ranks, folder, **options):
    data = write_rows(folder / "texts.jsonl", [{"text": text} for text in TEXTS])
    ended = ranks.succeed(
        "predict", **{"model": f"hf:{folder}/model", "data": data, "task": "feature-extraction"} | options
    )
    return np.array([row["embedding"] for row in ended.predictions()]), ended.result


PROMPTED = {"prompts": {"mine": "x y "}, "default_prompt_name": "mine"}


@pytest.mark.parametrize(
    "settings",
    [
        {"pooling": ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")},
        {"pooling": ("mean", "weightedmean", "cls", "max"), "include_prompt": False, **PROMPTED},
        {"then": [modules.Dense(16, 9), modules.Normalize(), modules.Dense(9, 7, False, None)], "truncate_dim": 5},
        {"save": lambda folder: save_generator(folder, adds="$A </s>"), "pooling": "lasttoken", **PROMPTED},
        {"save": lambda folder: save_generator(folder, "T5ForConditionalGeneration", adds="$A </s>")},
    ],
    ids=["all poolings", "without the prompt", "dense", "a decoder", "T5"],
)
def test_the_models_own_files_decide(ranks, tmp_path, settings):
    model = save_sentence_model(tmp_path, **settings)
    np.testing.assert_allclose(embedded(ranks, tmp_path)[0], model.encode(TEXTS), atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_the_files_beside_an_adapter_decide_and_are_in_its_hash(ranks, hub, tmp_path):
    save_sentence_model(tmp_path)
    first = modules.Transformer(str(tmp_path / "model"))
    model = SentenceTransformer(modules=[first, modules.Pooling(16, "cls"), modules.Dense(16, 16)], **PROMPTED)
    model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    model.save(adapter := str(tmp_path / "adapter"), create_model_card=False)
    (tmp_path / "adapter/sentence_bert_config.json").unlink()
    (tmp_path / "adapter/sentence_roberta_config.json").write_text(json.dumps({"max_seq_length": 7}))  # its older name
    expected = SentenceTransformer(adapter).encode(TEXTS)
    saved = (file for file in (tmp_path / "adapter").rglob("*") if file.is_file())
    hub.pages.files = {str(file.relative_to(adapter)): file.read_bytes() for file in saved}
    hashes = set()
    for named in ({"model": f"hf:{adapter}"}, {"adapter": adapter}, {"adapter": "hf://org/tuned"}):
        vectors, result = embedded(ranks, tmp_path, **named)
        np.testing.assert_allclose(vectors, expected, atol=1e-5)
        hashes.add(result["provenance"]["adapter_sha256"])
    assert len(hashes) == 1
    for folder, changed in (("1_Pooling", modules.Pooling(16, "max")), ("2_Dense", modules.Dense(16, 16))):
        changed.save(f"{adapter}/{folder}")
        hashes.add(embedded(ranks, tmp_path, adapter=adapter)[1]["provenance"]["adapter_sha256"])
    assert len(hashes) == 3


def test_the_files_of_earlier_releases_and_a_change_to_them_are_followed(ranks, tmp_path):
    save_sentence_model(tmp_path, lambda folder: save_generator(folder, adds="<s> $A"))
    (tmp_path / "model/sentence_bert_config.json").unlink()
    (tmp_path / "model/sentence_distilbert_config.json").write_text(
        json.dumps({"max_seq_length": 7, "do_lower_case": True})
    )
    revisions = set()
    for mode in ("pooling_mode_max_tokens", "pooling_mode_mean_tokens"):
        (tmp_path / "model/1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 16, mode: True}))
        vectors, result = embedded(ranks, tmp_path, task_args={"prefix": "z", "normalize": True})
        expected = SentenceTransformer(str(tmp_path / "model")).encode(TEXTS, prompt="z", normalize_embeddings=True)
        np.testing.assert_allclose(vectors, expected, atol=1e-5)
        revisions.add(result["provenance"]["revision"])
    assert (result["truncated"], result["provenance"]["preprocessing"]["max_tokens"], len(revisions)) == (2, 7, 2)


def test_a_model_without_such_files_or_a_pooler_gets_the_mean_and_a_warning(ranks, tmp_path):
    save_bert(tmp_path / "model", "ForMaskedLM")
    vectors, result = embedded(ranks, tmp_path)
    np.testing.assert_allclose(vectors, SentenceTransformer(str(tmp_path / "model")).encode(TEXTS), atol=1e-5)
    assert "its pooling is a guess: mean" in result["warnings"][-1]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", lambda listed: [*listed, {"path": "", "type": "own.Normalize"}], "but it has"),
        ("modules.json", lambda listed: [listed[0], listed[1] | {"path": "../base"}], "outside its folder"),
        ("modules.json", lambda listed: [listed[0], listed[1] | {"path": "gone"}], "has no gone/config.json"),
        ("1_Pooling/config.json", lambda _: {"pooling_mode": "median"}, "knows no pooling 'median'"),
        ("sentence_bert_config.json", lambda _: {"query_length": 8}, "what its `query_length` does"),
    ],
)
def test_files_that_cannot_be_followed_are_refused(ranks, tmp_path, file, change, message):
    save_sentence_model(tmp_path)
    (path := tmp_path / "model" / file).write_text(json.dumps(change(json.loads(path.read_text()))))
    data = write_rows(tmp_path / "texts.jsonl", [{"text": "a"}])
    assert message in ranks.refuse("predict", model=f"hf:{tmp_path}/model", task="feature-extraction", data=data)


def of_timm(folder):
    model = timm.create_model("test_resnet").eval()
    torch.save(model.state_dict(), folder / "weights")
    model.reset_classifier(0)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return {"model": "timm:test_resnet", "weights": str(folder / "weights")}, lambda image: model(
        transform(image)[None]
    )


def of_torchvision(folder):
    model = torchvision.models.shufflenet_v2_x0_5().eval()
    torch.save(model.state_dict(), folder / "weights")
    model.fc, transform = torch.nn.Identity(), torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT.transforms()
    params = {"model": "torchvision:shufflenet_v2_x0_5", "weights": str(folder / "weights")}
    return params, lambda image: model(transform(image)[None])


def of_transformers(folder, name):
    model = (
        tiny(name)
        if name in CONFIGS
        else transformers.ViTMAEModel(transformers.ViTMAEConfig(**CONFIGS["ViTForImageClassification"])).eval()
    )
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    for each in (model, processor):
        each.save_pretrained(folder / "model")

    def features(image):
        pixels = processor(image, return_tensors="pt")
        if name == "ViTMAEModel":
            model.config.mask_ratio = 0.0
            return model(**pixels).last_hidden_state[:, 0]
        if name == "CLIPModel":
            return model.get_image_features(**pixels).pooler_output
        return model.vit(**pixels).last_hidden_state[:, 0]

    return {"model": f"hf:{folder}/model"}, features


@pytest.mark.parametrize(
    "save",
    [
        of_timm,
        of_torchvision,
        lambda folder: of_transformers(folder, "ViTForImageClassification"),
        lambda folder: of_transformers(folder, "CLIPModel"),
        lambda folder: of_transformers(folder, "ViTMAEModel"),
    ],
    ids=["timm", "torchvision", "ViT", "CLIP", "MAE"],
)
def test_an_images_features_are_those_before_the_head(ranks, tmp_path, save):
    params, features = save(tmp_path)
    for number in range(2):
        (tmp_path / f"{number}.png").write_bytes(png(number, (20, 30)))
    (tmp_path / "list.csv").write_text("id,path\n7,0.png\n8,1.png\n")
    vectors, _ = embedded(ranks, tmp_path, **params, data=str(tmp_path / "list.csv"))
    with torch.no_grad():
        expected = torch.cat([features(Image.open(tmp_path / f"{number}.png")) for number in range(2)]).numpy()
    np.testing.assert_allclose(vectors, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize(("family", "padding"), [("CLIP", False), ("Siglip", "max_length")])
def test_a_model_with_two_towers_embeds_texts_by_its_own(ranks, tmp_path, family, padding):
    _, tokenizer = save_language_model(tmp_path / "model")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": len(tokenizer), "max_position_embeddings": 64, "eos_token_id": 3, "bos_token_id": 2}
    architecture = getattr(transformers, f"{family}Model")
    model = architecture(architecture.config_class(text_config=text, vision_config=sizes | {"image_size": 32})).eval()
    model.save_pretrained(tmp_path / "model")
    with torch.no_grad():
        tokens = (
            tokenizer(each, padding=padding, max_length=64, truncation=True, return_tensors="pt") for each in TEXTS
        )
        expected = torch.cat([model.get_text_features(each.input_ids).pooler_output for each in tokens])
    np.testing.assert_allclose(embedded(ranks, tmp_path)[0], expected.numpy(), atol=1e-5)


def test_a_model_of_images_refuses_texts(ranks, tmp_path):
    data = write_rows(tmp_path / "texts.jsonl", [{"text": "a"}])
    params = of_timm(tmp_path)[0] | {"data": data}
    assert "takes images" in ranks.refuse("predict", **params, task="feature-extraction")


@pytest.mark.parametrize("similarity", ["dot", "euclidean", "manhattan"])
def test_pairs_are_compared_as_the_model_says_and_ties_share_a_rank(ranks, tmp_path, similarity):
    model = save_sentence_model(tmp_path, similarity_fn_name=similarity)
    firsts, seconds, labels = ["a", "b c", "d", "e f", "g"], ["a b", "x", "d d", "y z", "g h"], [4.5, 1, 4.5, 0, 2]
    lines = [f"{a};{b};{str(label).replace('.', ',')}\n" for a, b, label in zip(firsts, seconds, labels, strict=True)]
    (tmp_path / "pairs.csv").write_text("sentence1;sentence2;score\n" + "".join(lines) + "a;b;high\n")
    params = {"model": f"hf:{tmp_path}/model", "task": "sentence-similarity", "data": str(tmp_path / "pairs.csv")}
    assert "its label 'high' is not a number" in ranks.refuse("evaluate", **params)
    alike = model.similarity_pairwise(model.encode(firsts), model.encode(seconds))
    expected = {"spearman": stats.spearmanr(alike, labels)[0], "pearson": stats.pearsonr(alike, labels)[0]}
    assert ranks.succeed("evaluate", **params, max_skipped=1).result["metrics"] == pytest.approx(expected, abs=1e-5)
