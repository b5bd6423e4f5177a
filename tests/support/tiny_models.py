"""Hugging Face models that are small enough to make in a test."""

import string

import torch
import transformers

WINDOW = 16
_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, *string.digits]
_WORDS += [f"##{letter}" for letter in _WORDS[5:]]


def save_language_model(folder, architecture=transformers.GPT2LMHeadModel):
    """Each letter is a token."""
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(_WORDS)}, eos_token="[SEP]")
    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "max_position_embeddings": WINDOW}
    torch.manual_seed(0)
    model = architecture(architecture.config_class(vocab_size=len(_WORDS), initializer_range=0.5, **sizes)).eval()
    for each in (tokenizer, model):
        each.save_pretrained(folder)
    return model, tokenizer
