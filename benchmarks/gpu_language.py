"""A language model on a GPU, beside plain loops of transformers. It has Llama 3.2 1B's shape and random weights."""

import random
import string
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch
import transformers

from benchmarks.measuring import meets
from benchmarks.quiet_ranks import QuietRanks
from muster_workers.base.iterators import batched
from tests.support.generators import save_generator, write_rows
from tests.support.tiny_models import LLAMA_1B

BATCH, PROMPTS, NEW_TOKENS, QUESTIONS = 64, 128, 64, 256
RNG = random.Random(0)


def text(least, most):
    """Return a text with a token for each character."""
    return "".join(RNG.choices(string.ascii_lowercase, k=RNG.randint(least, most)))


def seconds_and_result(action, *arguments, **options):
    """Time the second call, since the first loads the model and the kernels."""
    action(*arguments, **options)
    started = time.perf_counter()
    result = action(*arguments, **options)
    return time.perf_counter() - started, result


def plain_generation(model, tokenizer, prompts, **sampling):
    for batch in batched(sorted(prompts, key=len), BATCH):
        inputs = tokenizer(list(batch), padding=True, padding_side="left", return_tensors="pt").to(model.device)
        model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=bool(sampling), top_k=None, **sampling).cpu()


def plain_choices(model, tokenizer, rows):
    """Return the likeliest choice of each row. Its choices have one token each, so they share a pass."""
    chosen = []
    for batch in batched(rows, BATCH):
        inputs = tokenizer([row["question"] + " " for row in batch], padding=True, padding_side="left")
        tokens, mask = (torch.tensor(inputs[name], device=model.device) for name in ("input_ids", "attention_mask"))
        with torch.inference_mode():
            logits = model(tokens, mask, (mask.cumsum(1) - 1).clamp(0), logits_to_keep=1, use_cache=False).logits
        chosen += logits[:, -1, tokenizer.convert_tokens_to_ids(batch[0]["choices"])].argmax(1).tolist()
    return chosen


def generation(evaluate, model, tokenizer, folder, name, **sampling):
    prompts = [text(100, 400) for _ in range(PROMPTS)]
    data = write_rows(folder / "prompts.jsonl", [{"input": each, "label": "a"} for each in prompts])
    params = {"task": "text-generation", "data": data, "generation": {"max_new_tokens": NEW_TOKENS} | sampling}
    first = evaluate(**params).result
    started, second = time.perf_counter(), evaluate(**params).result
    ours = second["usage"]["output_tokens"] / (time.perf_counter() - started)
    plain = PROMPTS * NEW_TOKENS / seconds_and_result(plain_generation, model, tokenizer, prompts, **sampling)[0]
    print(f"{name} generation, tokens a second: {ours:,.0f}, and {plain:,.0f} with `generate`")
    yield meets("  the ratio", ours / plain, least=0.9)
    repeats = first["predictions_sha256"] == second["predictions_sha256"]
    yield meets(
        "  repeats itself, deterministically", repeats * second["provenance"]["deterministic_algorithms"], least=1
    )


def multiple_choice(evaluate, model, tokenizer, folder):
    shots = text(600, 600)
    rows = [{"question": shots + text(50, 200), "choices": list("abcd"), "label": 0} for _ in range(QUESTIONS)]
    params = {"task": "multiple-choice", "data": write_rows(folder / "questions.jsonl", rows)}
    ours, _ = seconds_and_result(evaluate, **params)
    plain, _ = seconds_and_result(plain_choices, model, tokenizer, rows)
    print(f"Questions a second, after the same shots: {QUESTIONS / ours:,.0f}, and {QUESTIONS / plain:,.0f} in a loop")
    yield meets("  the ratio", plain / ours, least=1)
    ended = evaluate(**params, dtype="float32", limit=BATCH)
    expected = plain_choices(model.float(), tokenizer, rows[:BATCH])
    differing = sum(
        int(row["prediction"]) != each for row, each in zip(ended.rows("predictions.parquet"), expected, strict=True)
    )
    yield meets(f"  answers of {BATCH} that are not the loop's, in float32", differing, most=0)


def main(device="cuda:0", sizes=LLAMA_1B):
    if device != "cpu" and not torch.cuda.is_available():
        print("There is no GPU, so nothing was compared.")
        return True
    with tempfile.TemporaryDirectory() as name, closing(QuietRanks(name, 4, model_cache_bytes=10**10)) as ranks:
        folder = Path(name)
        _, tokenizer = save_generator(folder / "model")
        config = transformers.LlamaConfig(**sizes, bos_token_id=0, eos_token_id=1, pad_token_id=2)
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        model.save_pretrained(folder / "model")
        ranks.succeed("netcheck", device=device, sizes=[4], iterations=1)  # so that the rest can be warm

        def evaluate(dtype="bfloat16", **params):
            given = {"model": f"hf:{folder}/model", "dtype": dtype, "batch_size": BATCH}
            return ranks.succeed("evaluate", **given | params, device=device, warm=True)

        verdicts = [*generation(evaluate, model, tokenizer, folder, "Greedy")]
        verdicts += generation(evaluate, model, tokenizer, folder, "Sampled", temperature=0.8, top_p=0.95)
        return all([*verdicts, *multiple_choice(evaluate, model, tokenizer, folder)])


if __name__ == "__main__":
    sys.exit(not main())
