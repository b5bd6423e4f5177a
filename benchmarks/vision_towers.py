"""Whether `analyze` counts the vision tower of each model of text and images in transformers, from its config alone.

Where it does not, it must say so. Names of model types as arguments narrow the sweep.
"""

import contextlib
import sys
import tempfile
from collections import Counter

import transformers
from transformers.models.auto import modeling_auto

from tests.support.ranks import Ranks

ARCHITECTURES = {
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
del ARCHITECTURES["mistral4"]  # transformers lists it there, but its class and config are for text alone.
# The default configs of these contradict themselves, or have no tower.
REPAIRS = {
    "gemma3": {"mm_tokens_per_image": 49},
    **{name: {"vision_config": {}} for name in ("gemma4", "gemma4_unified")},
    "llama4": {"vision_config": {"hidden_size": 1408, "num_hidden_layers": 2, "vision_output_dim": 4096}},
    "qwen2_vl": {"vision_config": {"hidden_size": 8192}},
    "qwen2_5_vl": {"vision_config": {"hidden_size": 1280, "out_hidden_size": 8192}},
    **{name: {"vision_config": {"out_hidden_size": 4096}} for name in ("qwen3_vl", "qwen3_5")},
    **{name: {"vision_config": {"out_hidden_size": 2048}} for name in ("qwen3_vl_moe", "qwen3_5_moe")},
    **{name: {"vision_config": {"image_size": 512}} for name in ("idefics3", "smolvlm")},
}


def shallow(config):
    """Cut the text model to two layers if all its layers are alike, since more would only take longer."""
    text = config.get_text_config()
    kinds = {name: value for name, value in vars(text).items() if name.endswith("layer_types") and value}
    if not hasattr(text, "cross_attention_layers") and all(len(set(value)) == 1 for value in kinds.values()):
        text.update({"num_hidden_layers": 2} | {name: value[:2] for name, value in kinds.items()})
    return config


def outcome(ranks, model_type):
    with tempfile.TemporaryDirectory() as folder:
        try:
            settings = {"architectures": [ARCHITECTURES[model_type]], **REPAIRS.get(model_type, {})}
            shallow(transformers.AutoConfig.for_model(model_type, **settings)).save_pretrained(folder)
        except Exception as error:
            return "no default config", str(error)
        with contextlib.redirect_stdout(None):
            ended = ranks.run("analyze", model=f"hf:{folder}", sequence_length=16)
    if ended.error:
        return "refused", ended.error.message.replace(folder, "")
    towers = [row for row in ended.rows("modules.parquet") if "vis" in row["name"] or "image" in row["name"]]
    not_run = " ".join(each for each in ended.result["warnings"] if "did not run" in each)
    if any(row["macs"] for row in towers) or any(each["name"] == "pixel_values" for each in ended.result["inputs"]):
        return "counted", not_run
    return "reported" if not_run else "SILENT", not_run


def main():
    transformers.logging.set_verbosity_error()
    counts = Counter()
    with tempfile.TemporaryDirectory() as store, contextlib.closing(Ranks(store)) as ranks:
        for model_type in sys.argv[1:] or ARCHITECTURES:
            verdict, detail = outcome(ranks, model_type)
            counts[verdict] += 1
            print(f"{model_type:28}{verdict:19}{' '.join(detail.split())[-200:]}", flush=True)
    print(dict(counts))
    return not counts["SILENT"]


if __name__ == "__main__":
    sys.exit(not main())
