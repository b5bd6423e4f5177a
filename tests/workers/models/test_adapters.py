"""PEFT's adapters give PEFT's own figures, and models load from S3 and from a job's artifacts."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from peft.tuners.lora.astra import preprocess_astra
from peft.tuners.lora.config import AstraConfig, CordaConfig
from peft.tuners.lora.corda import preprocess_corda

from muster_workers.models import cache
from tests.support.field_scores import answer_of
from tests.support.generators import write_rows
from tests.support.images import IMAGES, image_table, opened, plain_loop, predicted
from tests.support.tiny_heads import save_bert
from tests.support.tiny_models import save_language_model, tiny

pytestmark = pytest.mark.filterwarnings("ignore")

TEXT = "a b c d e f g"


@pytest.fixture
def base(tmp_path):
    """The folder of a saved model, the model, its tokenizer, and the params of a task."""
    options = {"intermediate_size": 8, "tie_word_embeddings": True}
    _, tokenizer = save_language_model(folder := tmp_path / "base", transformers.LlamaForCausalLM, **options)
    (tmp_path / "t.txt").write_text(TEXT)
    task = {"task": "language-modeling", "data": str(tmp_path / "t.txt"), "resamples": 0}
    return folder, transformers.AutoModelForCausalLM.from_pretrained(folder), tokenizer, task


def trained(model, folder, config=None, **options):
    """Save an adapter whose every trained weight has moved."""
    adapted = peft.get_peft_model(copy.deepcopy(model), config or peft.LoraConfig(task_type="CAUSAL_LM", **options))
    for weight in (each for each in adapted.parameters() if each.requires_grad):
        weight.data += 0.3 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted.eval()


def perplexity(model, tokenizer):
    tokens = torch.tensor([tokenizer(TEXT)["input_ids"][:-1]])
    loss = torch.nn.functional.cross_entropy(model(tokens).logits[0, :-1], tokens[0, 1:])
    return pytest.approx(loss.exp().item(), rel=1e-4)


def scored(ranks, **params):
    return ranks.succeed("evaluate", **params).result["metrics"]["token_perplexity"]


def test_ten_adapters_load_their_base_once_and_each_gives_pefts_perplexity(ranks, base, tmp_path, monkeypatch, capsys):
    folder, model, tokenizer, task = base
    warm, get = cache.ModelCache(2**30), cache.ModelCache.get
    monkeypatch.setattr(cache.ModelCache, "get", lambda _, *arguments: get(warm, *arguments))
    kinds = [
        {},
        {"target_modules": "all-linear", "use_dora": True},
        {"modules_to_save": ["norm", "lm_head"]},
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
        {"target_modules": ["embed_tokens", "v_proj"]},
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}},
        {"config": peft.IA3Config(task_type="CAUSAL_LM")},
        {"config": peft.LoHaConfig(target_modules=["q_proj"])},
        {"layers_to_transform": [1]},
        {"config": peft.AdaLoraConfig(task_type="CAUSAL_LM", total_step=9)},
    ]
    for number, options in enumerate(kinds):
        expected = perplexity(trained(model, adapter := tmp_path / str(number), **options), tokenizer)
        named = {"model": f"hf:{adapter}"} if number % 2 else {"model": f"hf:{folder}", "adapter": str(adapter)}
        assert scored(ranks, **named, **task) == expected, options
    assert scored(ranks, model=f"hf:{folder}", **task) == perplexity(model, tokenizer)
    assert capsys.readouterr().out.count(" loaded in ") == 1


@pytest.mark.parametrize("trains_the_token", [False, True])
def test_an_adapter_with_more_tokens_brings_its_tokenizer(ranks, base, tmp_path, trains_the_token):
    folder, model, tokenizer, task = base
    tokenizer.add_tokens(["c d"])
    model.resize_token_embeddings(len(tokenizer))
    indices = [len(tokenizer) - 1] if trains_the_token else None
    expected = perplexity(trained(model, adapter := tmp_path / "me@work", trainable_token_indices=indices), tokenizer)
    without = ranks.succeed("evaluate", model=f"hf:{adapter}", **task).result
    assert "has no tokenizer" in " ".join(without["warnings"])
    tokenizer.save_pretrained(adapter)
    result = ranks.succeed("evaluate", model=f"hf:{folder}", adapter=str(adapter), **task).result
    assert result["metrics"]["token_perplexity"] == expected
    assert result["provenance"]["adapter_sha256"] != without["provenance"]["adapter_sha256"]


def test_an_adapters_hash_covers_its_chat_template(ranks, base, tmp_path):
    _, model, tokenizer, task = base
    trained(model, adapter := tmp_path / "adapter")
    hashes = set()
    for template in ("a {{ messages[0].content }}", "b {{ messages[0].content }}"):
        tokenizer.chat_template = template
        tokenizer.save_pretrained(adapter)
        hashes.add(ranks.succeed("evaluate", model=f"hf:{adapter}", **task).result["provenance"]["adapter_sha256"])
    assert len(hashes) == 2


def test_a_classifiers_adapter_brings_its_head(ranks, base, tmp_path):
    folder, _, tokenizer, _ = base
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3, pad_token_id=0)
    adapted = trained(model, adapter := tmp_path / "adapter", peft.LoraConfig(task_type="SEQ_CLS"))
    (tmp_path / "t.csv").write_text(f"text,label\n{TEXT},2\n")
    task = {"task": "text-classification", "data": str(tmp_path / "t.csv")}
    [row] = ranks.succeed("evaluate", model=f"hf:{adapter}", **task).rows("predictions.parquet")
    expected = adapted(torch.tensor([tokenizer(TEXT)["input_ids"]])).logits.softmax(1).max().item()
    assert row["score"] == pytest.approx(expected, rel=1e-4)
    transformers.LlamaConfig(id2label={0: "c", 1: "b", 2: "a"}).save_pretrained(adapter)
    (tmp_path / "t.csv").write_text(f"text,label\n{TEXT},a\n")
    [named] = ranks.succeed("evaluate", model=f"hf:{adapter}", **task).rows("predictions.parquet")
    assert named["prediction_name"] == "cba"[adapted(torch.tensor([tokenizer(TEXT)["input_ids"]])).logits.argmax()]
    transformers.LlamaConfig(num_labels=3, problem_type="multi_label_classification").save_pretrained(adapter)
    assert "is made for multi_label_classification" in ranks.refuse("evaluate", model=f"hf:{adapter}", **task)
    assert "score.weight" in ranks.refuse("evaluate", model=f"hf:{folder}", model_args={"num_labels": 3}, **task)


def test_an_adapter_that_transformers_saved_without_a_head_needs_the_bases(ranks, tmp_path):
    _, tokenizer = save_bert(tmp_path / "base", "ForSequenceClassification")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    model.eval().save_pretrained(adapter := tmp_path / "adapter")
    task = {"task": "text-classification", "data": write_rows(tmp_path / "t.jsonl", [{"text": TEXT, "label": 0}])}
    [row] = ranks.succeed("evaluate", model=f"hf:{adapter}", **task).predictions()
    assert row["score"] == pytest.approx(model(**tokenizer(TEXT, return_tensors="pt")).logits.softmax(1).max().item())
    save_bert(tmp_path / "base", "ForMaskedLM")
    assert "classifier.weight" in ranks.refuse("evaluate", model=f"hf:{adapter}", **task)


def test_an_adapter_is_scored_with_the_image_processor_that_it_was_trained_with(ranks, tmp_path):
    size, folder = {"height": 16, "width": 16}, tmp_path / "base"
    tiny("ViTForImageClassification", initializer_range=0.5, num_labels=7).save_pretrained(folder)
    transformers.ViTImageProcessor(size=size).save_pretrained(folder)
    model = transformers.AutoModelForImageClassification.from_pretrained(folder)
    adapted = trained(model, adapter := tmp_path / "adapter", peft.LoraConfig(target_modules="all-linear"))
    (own := transformers.ViTImageProcessor(size=size, image_mean=[0.1, 0.9, 0.3])).save_pretrained(adapter)
    tensors = [own(image, return_tensors="pt")["pixel_values"] for image in opened()]
    ended = ranks.succeed("evaluate", model=f"hf:{adapter}", **image_table(tmp_path))
    assert predicted(ended) == plain_loop(lambda pixels: adapted(pixels).logits, tensors)


def test_an_adapter_brings_its_head_for_answers(ranks, tmp_path):
    _, tokenizer = save_bert(tmp_path / "base", "ForMaskedLM")
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path / "base")
    adapted = trained(model, adapter := tmp_path / "adapter", peft.LoraConfig(task_type="QUESTION_ANS"))
    data = write_rows(tmp_path / "t.jsonl", [{"question": "x y", "context": TEXT, "answers": ["a"]}])
    [row] = ranks.succeed("evaluate", model=f"hf:{adapter}", task="question-answering", data=data).predictions()
    assert row["prediction"] == answer_of(adapted, tokenizer, "x y", TEXT, 48, 16)[0]
    counts = ranks.succeed("analyze", model=f"hf:{adapter}", sequence_length=4).result["parameters"]
    assert (counts["trainable"], counts["total"]) == adapted.get_nb_trainable_parameters()


def test_an_adapter_for_answers_that_transformers_trained_keeps_its_token_types(ranks, tmp_path):
    _, tokenizer = save_bert(tmp_path / "base", "ForQuestionAnswering")
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(task_type="QUESTION_ANS", init_lora_weights=False))
    model.eval().save_pretrained(adapter := tmp_path / "adapter")
    rows = [{"question": question, "context": TEXT, "answers": ["a"]} for question in ("x", "x y", "z y x", "a b c d")]
    task = {"task": "question-answering", "data": write_rows(tmp_path / "t.jsonl", rows)}
    answers = [row["prediction"] for row in ranks.succeed("evaluate", model=f"hf:{adapter}", **task).predictions()]
    assert answers == [answer_of(model, tokenizer, row["question"], TEXT, 48, 16)[0] for row in rows]
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"inference_mode": True}))  # as PEFT's wrapper has it
    without = ranks.succeed("evaluate", model=f"hf:{adapter}", **task).predictions()
    assert [row["prediction"] for row in without] != answers


def test_an_adapter_goes_on_a_users_model_and_is_analysed_and_checked(ranks, base, tmp_path, cnn):
    params, before, model = cnn
    params |= image_table(tmp_path, IMAGES)
    adapted = trained(model, adapter := tmp_path / "on cnn", peft.LoraConfig(target_modules=["0"]))
    ended = ranks.succeed("evaluate", **params, adapter=str(adapter))
    torch.save(adapted.merge_and_unload().state_dict(), params["weights"])
    merged = ranks.succeed("evaluate", **params)
    scores = [[score for _, score in each] for each in (predicted(ended), predicted(merged), before)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-6) != scores[2]

    wide = transformers.LlamaConfig(hidden_size=256, intermediate_size=8, num_hidden_layers=1, vocab_size=9)
    transformers.LlamaForCausalLM(wide).save_pretrained(tmp_path / "wide")
    llama = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "wide")
    adapted = trained(llama, adapter := tmp_path / "on llama", init_lora_weights="pissa")
    named = {"model": f"hf:{adapter}", "sequence_length": 4}
    result = ranks.succeed("analyze", **named).result
    assert (result["parameters"]["trainable"], result["parameters"]["total"]) == adapted.get_nb_trainable_parameters()
    checked = ranks.succeed("check", **named).result
    assert (checked["ok"], checked["adapter_sha256"]) == (True, result["adapter_sha256"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": "../trainer/models/base"}, "which is not here"),
        ({"base_model_name_or_path": "/etc"}, "outside the places"),
        ({"base_model_name_or_path": "s3://another-teams/model"}, "outside the places"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "megatron_config"),
        ({"peft_type": "XLORA"}, "Muster takes LORA"),
        ({"r": 3}, "does not fit"),
        ({"target_modules": ["q_proj"]}, "no place for"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "lacks"),
    ],
)
def test_a_bad_adapter_is_refused_and_its_base_is_confined(ranks, base, tmp_path, changes, words):
    trained(base[1], adapter := tmp_path / "adapter")
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    assert words in ranks.refuse("evaluate", model=f"hf:{adapter}", **base[3], confined_to=[tmp_path])


@pytest.mark.parametrize("method", ["lora_ga", "corda", "astra"])
def test_a_start_from_data_is_taken_only_as_a_plain_lora_since_it_changed_the_base(ranks, base, tmp_path, method):
    _, model, tokenizer, task = base
    settings = {"lora_ga": peft.LoraGAConfig, "corda": CordaConfig, "astra": AstraConfig}[method]
    config = peft.LoraConfig(r=2, init_lora_weights=method, task_type="CAUSAL_LM", **{f"{method}_config": settings()})
    config.target_modules, tokens = {"q_proj", "v_proj"}, torch.tensor([tokenizer(TEXT)["input_ids"]])
    if method == "lora_ga":
        peft.preprocess_loraga(model, config, lambda: model(tokens, labels=tokens).loss.backward())
    else:
        {"corda": preprocess_corda, "astra": preprocess_astra}[method](model, config, lambda: model(tokens))
    (adapted := peft.get_peft_model(model, config).eval()).save_pretrained(start := tmp_path / "start")
    assert "path_initial_model_for_weight_conversion" in ranks.refuse("evaluate", model=f"hf:{start}", **task)
    for weight in (each for each in adapted.parameters() if each.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    expected = perplexity(adapted, tokenizer)
    adapted.save_pretrained(plain := tmp_path / "plain", path_initial_model_for_weight_conversion=str(start))
    assert scored(ranks, model=f"hf:{plain}", **task) == expected


def test_a_folder_with_weights_and_an_adapter_must_say_which_it_means(ranks, base):
    folder, model, tokenizer, task = base
    adapted, task = trained(model, folder), task | {"model": f"hf:{folder}"}
    assert "may or may not be merged" in ranks.refuse("evaluate", **task)
    assert scored(ranks, **task, adapter=str(folder)) == perplexity(adapted, tokenizer)
    assert scored(ranks, **task, weights=str(folder / "model.safetensors")) == perplexity(model, tokenizer)
    (folder / "adapter_model.safetensors").unlink()
    assert scored(ranks, **task) == perplexity(model, tokenizer)


def test_pissas_randomised_start_is_warned_of_since_it_cannot_be_repeated(ranks, base, tmp_path):
    _, model, tokenizer, task = base
    adapted = trained(model, adapter := tmp_path / "adapter", r=2, init_lora_weights="pissa_niter_1")
    result = ranks.succeed("evaluate", model=f"hf:{adapter}", **task).result
    assert result["metrics"]["token_perplexity"] != perplexity(adapted, tokenizer)
    assert "randomised SVD" in " ".join(result["warnings"])


def test_an_adapter_on_the_hub_needs_a_base_that_the_job_may_use(ranks, hub, base, tmp_path):
    folder, model, tokenizer, task = base
    hub.pages.files = {file.name: file.read_bytes() for file in folder.iterdir()}
    model.name_or_path = "org/private"
    expected = perplexity(trained(model, adapter := tmp_path / "adapter"), tokenizer)
    hub.pages.own_files["org/tuned"] = {file.name: file.read_bytes() for file in adapter.iterdir()}
    assert scored(ranks, model="hf:org/tuned", **task) == expected
    assert scored(ranks, model=f"hf:{folder}", adapter="hf://org/tuned", **task) == expected
    assert "hf://org/private is private" in ranks.refuse(
        "evaluate", model="hf:org/tuned", **task, confined_to=[tmp_path]
    )


def test_a_model_and_an_adapter_load_from_s3_and_from_a_jobs_artifacts(ranks, base, bucket, tmp_path):
    folder, model, tokenizer, task = base
    expected, (root, put) = perplexity(trained(model, tmp_path / "adapter"), tokenizer), bucket
    shutil.rmtree(folder)
    for each, options in ((tokenizer, {}), (model, {"max_shard_size": 8000})):
        each.save_pretrained(folder, **options)
    for file in folder.iterdir():
        put(f"base/{file.name}", file.read_bytes())
    assert scored(ranks, model=f"hf:{root}/base", **task) == perplexity(model, tokenizer)
    assert "such as base" in ranks.refuse("evaluate", model=f"hf:{root}", **task)
    saving = "from muster_workers import rank; import pathlib\nfor name in ('base', 'adapter'): "
    (tmp_path / "save.py").write_text(saving + "rank.save_artifact(name, pathlib.Path(name))")
    job = ranks.succeed("run", code=str(tmp_path / "save.py")).id
    assert scored(ranks, model=f"hf:job://{job}/base", adapter=f"job://{job}/adapter", **task) == expected
