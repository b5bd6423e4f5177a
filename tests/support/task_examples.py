"""A small job for any task, made from its spec alone. A spec that asks for something new here raises `KeyError`."""

import random
import string

import pyarrow as pa
import pyarrow.parquet as pq
import transformers

from muster.wire.specs import Capability, Role
from tests.support.field_scores import write_beir
from tests.support.generators import save_generator
from tests.support.site import png
from tests.support.tiny_heads import TAGS, THINGS, save_bert, save_ctc, save_detector, wav
from tests.support.tiny_models import save_language_model, tiny

ROWS = 21


def _image_classifier(folder):
    tiny("ViTForImageClassification", initializer_range=0.5).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)


def _text(rng, most=12):
    return " ".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, most)))


_MODELS = {
    Capability.CLASSIFY_IMAGES: _image_classifier,
    Capability.CLASSIFY_TEXTS: lambda folder: save_language_model(folder, transformers.BertForSequenceClassification),
    Capability.LOG_LIKELIHOOD: save_language_model,
    Capability.GENERATE: save_generator,
    Capability.EMBED_TEXTS: save_bert,
    Capability.EXTRACT_ANSWERS: lambda folder: save_bert(folder, "ForQuestionAnswering"),
    Capability.CLASSIFY_TOKENS: lambda folder: save_bert(folder, "ForTokenClassification", TAGS),
    Capability.DETECT_OBJECTS: save_detector,
    Capability.TRANSCRIBE: save_ctc,
    Capability.TORCH_MODULE: save_language_model,
}
_CELLS = {
    "text": _text,
    "any": _text,
    "image": lambda rng: png(rng.randrange(100)),
    "text or image": _text,
    "audio": lambda rng: wav(rng.randrange(100)),
    "class": lambda rng: rng.randrange(2),
    "choices": lambda rng: [f"{letter} {_text(rng, 3)}" for letter in "abc"],
}
# By task and role, where a role holds `any` value.
_OWN_CELLS = {
    ("sentence-similarity", "label"): lambda rng: rng.uniform(0, 5),
    ("question-answering", "input_pair"): lambda rng: _text(rng, 90),
    ("token-classification", "input"): lambda rng: [_text(rng, 3).replace(" ", "") for _ in range(5)],
    ("token-classification", "label"): lambda rng: rng.choices(TAGS, k=5),
    ("object-detection", "input"): lambda rng: png(rng.randrange(100), (8, 8)),
    ("object-detection", "label"): lambda rng: [
        {"bbox": [rng.uniform(0, 2), rng.uniform(0, 2), 5, 5], "category": name} for name in THINGS
    ],
}
_PIQA = {"goal": Role("text"), "sol1": Role("text"), "sol2": Role("text"), "label": Role("class")}


def example_of(spec, folder, code):
    """Save a model and a table in the folder, and return the params that run the task on them."""
    required = {"entrypoint": {"code": str(code), "entrypoint": f"{code.stem}:continued"}}
    _MODELS[spec.capability](folder / "model")
    rng, roles = random.Random(0), spec.roles or ({"text": Role("text")} if spec.reads_data else _PIQA)
    makers = {name: _OWN_CELLS.get((spec.name, name)) or _CELLS[role.holds] for name, role in roles.items()}
    columns = {name: [make(rng) for _ in range(ROWS)] for name, make in makers.items()}
    pq.write_table(pa.table(columns), folder / "data.parquet")
    params = {"task": spec.name, "model": f"hf:{folder}/model", "data": f"{folder}/data.parquet", "batch_size": 4}
    if spec.name == "text-retrieval":
        corpus = [{"_id": f"d{number}", "text": f"{_text(rng)} {number}"} for number in range(120)]
        queries = {f"q{number}": text for number, text in enumerate(columns["input"])}
        qrels = {key: {each["_id"]: rng.randint(1, 2) for each in rng.sample(corpus, 20)} for key in queries}
        return params | {"data": write_beir(folder / "beir", corpus, queries, qrels)}
    if not spec.reads_data:
        return params | {
            "data": None,
            "task_args": {"tasks": "piqa", "datasets": {"piqa": {"validation": params["data"]}}},
        }
    params |= {"columns": {name: name for name in spec.roles}} if spec.roles else {}
    params |= {"generation": {"max_new_tokens": 12, "stop": ["e"]}} if "generation" in spec.params else {}
    return params | {key: value for name in spec.required_params for key, value in required[name].items()}
