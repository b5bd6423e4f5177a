"""Tiny embedders, taggers, detectors and transcribers, and clips for them."""

import io
import json
import string
import wave

import numpy as np
import tokenizers
import torch
import transformers

from tests.support.tiny_models import save_language_model

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
THINGS = ["cat", "dog", "bird"]
RATE = 16_000


def save_bert(folder, head="Model", names=(), **settings):
    """Save a BERT that sees 48 tokens, one for each letter, and return it with its tokenizer."""
    classes = {"id2label": dict(enumerate(names))} if names else {}
    sizes = {"max_position_embeddings": 48, "num_hidden_layers": 1, "intermediate_size": 16}
    return save_language_model(folder, getattr(transformers, f"Bert{head}"), **sizes | classes | settings)


def save_detector(folder, names=THINGS):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"image_size": [16, 16], "patch_size": 4, "num_detection_tokens": 12, "use_mid_position_embeddings": False}
    torch.manual_seed(0)
    config = transformers.YolosConfig(**sizes, id2label=dict(enumerate(names)), initializer_range=0.3)
    model = transformers.YolosForObjectDetection(config)
    torch.nn.init.normal_(model.vit.embeddings.detection_tokens)
    model.save_pretrained(folder)
    transformers.YolosImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)


def save_ctc(folder):
    folder.mkdir(parents=True, exist_ok=True)
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase]
    (folder / "vocab.json").write_text(json.dumps({letter: index for index, letter in enumerate(letters)}))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"conv_dim": [8, 8], "conv_kernel": [40, 40], "conv_stride": [40, 40], "num_conv_pos_embedding_groups": 2}
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(
        **sizes, num_conv_pos_embeddings=4, vocab_size=len(letters), initializer_range=1.0
    )
    model = transformers.Wav2Vec2ForCTC(config).eval()
    for each in (
        model,
        transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json"),
        transformers.Wav2Vec2FeatureExtractor(),
    ):
        each.save_pretrained(folder)


def save_whisper(folder):
    """Save an English-only Whisper with windows of one second."""
    letters = [*string.ascii_lowercase, "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"]
    special = ["<|endoftext|>", "<|startoftranscript|>", "<|notimestamps|>"]
    vocabulary = {token: index for index, token in enumerate([*letters, *special])}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_special_tokens(
        {"extra_special_tokens": [tokenizers.AddedToken(each, special=True) for each in special[1:]]}
    )
    end, start, no_timestamps = (vocabulary[each] for each in special)
    ids = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": start}
    sizes = {
        f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
    }
    sizes |= {"d_model": 16, "max_source_positions": 50, "max_target_positions": 12, "vocab_size": len(vocabulary) + 51}
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**ids, **sizes, init_std=0.5))
    model.generation_config = transformers.GenerationConfig(
        **ids, no_timestamps_token_id=no_timestamps, is_multilingual=False, max_length=12
    )
    for each in (model, tokenizer, transformers.WhisperFeatureExtractor(chunk_length=1)):
        each.save_pretrained(folder)


def wav(seed, seconds=0.6, rate=RATE, channels=1):
    """Return the bytes of a few tones that change over time, which are the same at any rate."""
    rng, time = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    tones = sum(
        np.sin(2 * np.pi * pitch * time) * np.sin(pace * time) for pitch, pace in rng.uniform(2, 30, (4, 2)) * [40, 1]
    )
    with wave.open(file := io.BytesIO(), "wb") as clip:
        clip.setparams((channels, 2, rate, 0, "NONE", ""))
        clip.writeframes(np.repeat(tones * 6000, channels).astype("<i2").tobytes())
    return file.getvalue()
