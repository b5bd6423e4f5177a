"""Whether the model that `analyze` builds without weights is the one that transformers loads.

It tries each language model of transformers at a tiny size, with a head that is tied or not, under a config that says
either. Then it tries real models of the hub. Names of model types or repositories as arguments narrow the sweep.
"""

import contextlib
import itertools
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from muster.wire.kinds.analyze import AnalyzeParams
from muster_workers.base.meter import Meter
from muster_workers.tracing.traced_model import TracedModel
from tests.support.inputs import job_inputs

ARCHITECTURES = {
    **modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
REPOSITORIES = [
    *("google/flan-t5-small", "google-t5/t5-small", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    *("distilbert/distilbert-base-uncased", "openai/whisper-tiny", "facebook/dinov2-small", "microsoft/resnet-50"),
]
SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "intermediate_size", "moe_intermediate_size", "d_ff"), 32),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "encoder_attention_heads"), 2),
    **dict.fromkeys(("decoder_attention_heads", "n_head", "num_heads", "n_layer"), 2),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "ffn_dim"), 32),
    "vocab_size": 64,
    "pad_token_id": 0,
}
MOST_PARAMETERS = 5_000_000


def layout(module):
    """Return each parameter's names, shape and dtype."""
    names = {}
    for name, weight in module.named_parameters(remove_duplicate=False):
        names.setdefault(weight, []).append(name)
    return {(*sorted(each), weight.shape, weight.dtype) for weight, each in names.items()}


def differences(repository):
    params = {"model": f"hf:{repository}", "dtype": "float16"}
    with contextlib.ExitStack() as cleanup:
        inputs = job_inputs(cleanup)
        built = TracedModel(AnalyzeParams(**params), inputs, Meter()).skeleton
    return layout(built) ^ layout(type(built).from_pretrained(repository, dtype=torch.float16))


def shrunk(model_type, sizes=SIZES):
    """Return a tiny model of this type, or None if setting the usual size fields does not make one."""
    with contextlib.suppress(Exception):
        architecture = getattr(transformers, ARCHITECTURES[model_type])
        own = architecture.config_class().to_dict()
        config = architecture.config_class(**{name: sizes[name] for name in sizes if isinstance(own.get(name), int)})
        with torch.device("meta"):
            size = architecture(config).num_parameters()
        if size <= MOST_PARAMETERS and hasattr((model := architecture(config)).get_output_embeddings(), "weight"):
            return model
    return None


def saved_variants(model):
    """Yield folders that hold the model as it is built and with a head of its own, each under both configs."""
    for has_own_head, says_tied in itertools.product((False, True), repeat=2):
        if has_own_head:
            head = model.get_output_embeddings()
            head.weight = torch.nn.Parameter(torch.randn_like(head.weight))
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            file = Path(folder, "config.json")
            file.write_text(json.dumps(json.loads(file.read_text()) | {"tie_word_embeddings": says_tied}))
            yield folder


def main():
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = Counter()
    for name in sys.argv[1:] or [*ARCHITECTURES, *REPOSITORIES]:
        if "/" not in name and (model := shrunk(name)) is None:
            counts["not shrunk"] += 1
            continue
        try:
            found = set().union(*map(differences, [name] if "/" in name else saved_variants(model)))
            verdict = "DIFFERENT" if found else "equal"
        except Exception as error:
            verdict, found = "FAILED", repr(error)
        counts[verdict] += 1
        print(f"{name:40}{verdict:10}{str(found or '')[:300]}", flush=True)
    print(dict(counts))
    return not counts["DIFFERENT"] + counts["FAILED"]


if __name__ == "__main__":
    sys.exit(not main())
