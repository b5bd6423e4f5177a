"""Hugging Face models that are small enough to make in a test."""

import copy
import random
import string

import torch
import transformers

WINDOW = 16
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
LLAMA_1B |= {"num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True}
_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, *string.digits]
_WORDS += [f"##{letter}" for letter in _WORDS[5:]]


def save_language_model(folder, architecture=transformers.GPT2LMHeadModel, **settings):
    """Save a seeded model and a tokenizer with one token for each letter, and return both."""
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(_WORDS)}, eos_token="[SEP]")
    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "max_position_embeddings": WINDOW}
    torch.manual_seed(0)
    model = architecture(
        architecture.config_class(vocab_size=len(_WORDS), initializer_range=0.5, **sizes | settings)
    ).eval()
    for each in (tokenizer, model):
        each.save_pretrained(folder)
    return model, tokenizer


def save_text_classifier(folder, rows):
    """Save a classifier and a table of texts of mixed lengths, and return the params that evaluate it on them."""
    save_language_model(folder / "model", transformers.BertForSequenceClassification)
    rng = random.Random(0)
    texts = (" ".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, WINDOW - 2))) for _ in range(rows))
    (folder / "texts.csv").write_text("text,label\n" + "".join(f"{text},{rng.randrange(2)}\n" for text in texts))
    return {"model": f"hf:{folder}/model", "task": "text-classification", "data": f"{folder}/texts.csv"}


_TEXT = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 32}
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 8}
_SEQ2SEQ = {"d_model": 16, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 32}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 16, "patch_size": 4}
_ROTARY_SECTIONS = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}

CONFIGS = {
    **{f"{family}ForConditionalGeneration": _SEQ2SEQ for family in ("T5", "MT5", "UMT5")},
    "LlamaForCausalLM": _DECODER,
    "GPT2LMHeadModel": {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 32},
    "BertForMaskedLM": _TEXT,
    "CLIPModel": {"text_config": _TEXT, "vision_config": _VISION},
    "LlavaForConditionalGeneration": {"text_config": _DECODER, "vision_config": _VISION, "image_token_index": 31},
    "Gemma3ForConditionalGeneration": {
        "text_config": _DECODER,
        "vision_config": _VISION,
        "image_token_index": 31,
        "mm_tokens_per_image": 4,
    },
    "SmolVLMForConditionalGeneration": {
        "text_config": _DECODER,
        "vision_config": _VISION,
        "image_token_id": 31,
        "pad_token_id": 0,
    },
    "Qwen2VLForConditionalGeneration": {
        "text_config": _DECODER | _ROTARY_SECTIONS,
        "vision_config": {"depth": 1, "embed_dim": 8, "hidden_size": 16, "num_heads": 2, "patch_size": 56},
        "image_token_id": 31,
    },
    "Qwen2AudioForConditionalGeneration": {
        "text_config": _DECODER,
        "audio_config": {"d_model": 8, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 8},
    },
    "ViTForImageClassification": _VISION,
}


def tiny(name, **settings):
    """Return a seeded model of one of the architectures in CONFIGS."""
    architecture = getattr(transformers, name)
    torch.manual_seed(0)
    return architecture(architecture.config_class(**copy.deepcopy(CONFIGS[name]) | settings)).eval()
