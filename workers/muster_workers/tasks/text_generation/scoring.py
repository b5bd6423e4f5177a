"""Scores one sample's answers, and makes its row of the predictions."""

import hashlib
import json
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import pyarrow as pa

from muster.wire.kinds.evaluate import Answers
from muster.wire.tasks.text_generation import GenerationArgs
from muster_workers.interfaces.task import TRUNCATED
from muster_workers.models.capabilities import Completion
from muster_workers.tasks.text_generation.judge import Verdict
from muster_workers.tasks.text_generation.listing import CODE_BEFORE, JUDGE
from muster_workers.tasks.text_generation.matching import MATCHES, RIGHT_OR_WRONG, as_number, extracted
from muster_workers.tasks.text_generation.metrics import CORPUS_METRICS, STATISTICS, corpus_metric
from muster_workers.tasks.text_generation.programs import Programs, pass_at

DIGEST = "#digest"
COUNTERS = (
    *Answers.model_fields,
    "truncated",
    "unopened_reasoning",
    "prompt_tokens",
    "output_tokens",
    "judge_prompt_tokens",
    "judge_output_tokens",
)
"""Each has a column `#NAME`, which is summed for the result. No column that starts with # is published."""
_UNSCORED = ("prompt", "output", "prediction", "finish_reason", TRUNCATED)


class Answered(NamedTuple):
    """What became of one sample."""

    code_before: list[str]
    """The texts of which one may come before an answer that is run."""
    prompt: str | None
    completions: Sequence[Completion]
    answers: Sequence[str | None]
    """Each output without its reasoning, or None if that never ended."""
    unopened_reasoning: int
    """How many outputs end a reasoning whose start is nowhere to be seen."""
    verdicts: Sequence[Verdict] = ()


class Scorer:
    def __init__(
        self,
        args: GenerationArgs,
        programs: Programs,
        *,
        has_labels: bool,
        has_code: bool,
        several_labels: bool,
        several_outputs: bool,
    ) -> None:
        self._args = args
        self._programs = programs
        texts, label = (pa.list_(pa.string()) if each else pa.string() for each in (several_outputs, several_labels))
        types = {"prompt": pa.string(), "output": texts, "prediction": texts, "label": label}
        types |= {"finish_reason": texts, "correct": pa.bool_()}
        for name in args.wanted:
            if name in CORPUS_METRICS:
                types[name + STATISTICS] = pa.list_(pa.int64())
            else:
                types[name] = pa.bool_() if name in RIGHT_OR_WRONG and not several_outputs else pa.float64()
        types |= {"judge_output": texts} if args.judge else {}
        types |= {CODE_BEFORE: pa.list_(pa.string())} if has_code else {}
        types |= dict.fromkeys([DIGEST, *(f"#{name}" for name in COUNTERS)], pa.int64())
        self.schema = pa.schema({name: each for name, each in types.items() if has_labels or name != "label"})
        self.unscored_schema = pa.schema({name: types[name] for name in _UNSCORED})
        self._several_labels, self._several_outputs = several_labels, several_outputs

    def unscored_row(self, answered: Answered) -> dict[str, Any]:
        found = [extracted(self._args.extract, answer or "") for answer in answered.answers]
        is_cut = any(each.truncated for each in answered.completions)
        return self._answers(answered, found) | {"prompt": answered.prompt, TRUNCATED: int(is_cut)}

    def row(self, answered: Answered, targets: list[str]) -> dict[str, Any]:
        found = [extracted(self._args.extract, answer or "") for answer in answered.answers]
        metrics, right = self._metrics(answered, found, targets)
        row = self._answers(answered, found)
        row |= {"label": targets if self._several_labels else next(iter(targets), None), "correct": right, **metrics}
        digest = hashlib.sha256(json.dumps(row, sort_keys=True).encode()).digest()
        counts = {f"#{name}": count for name, count in self._counts(answered, found).items()}
        return (
            row
            | counts
            | {
                "prompt": answered.prompt,
                CODE_BEFORE: answered.code_before,
                DIGEST: int.from_bytes(digest[:8], signed=True),
            }
        )

    def _answers(self, answered: Answered, found: Sequence[str | None]) -> dict[str, Any]:
        of_each: dict[str, Sequence[str | None]] = {
            "output": [each.text for each in answered.completions],
            "prediction": [each and each.strip() for each in found],
            "finish_reason": [each.finish_reason for each in answered.completions],
            **({"judge_output": [each.reply.text for each in answered.verdicts]} if self._args.judge else {}),
        }
        return {name: values if self._several_outputs else values[0] for name, values in of_each.items()}

    def _metrics(
        self, answered: Answered, found: Sequence[str | None], targets: list[str]
    ) -> tuple[dict[str, Any], bool | None]:
        """Return the metrics' cells, and whether all answers are right by the first metric that can say so."""
        cells: dict[str, Any] = {}
        rights: dict[str, Sequence[bool | None]] = {}
        texts = [(each or "").strip() for each in found]
        passed = [
            bool(text) and self._programs.passes(answered.code_before, code or "", targets)
            for code, text in zip(found, texts, strict=True)
            if self._args.passes
        ]
        for name in self._args.wanted:
            if name in CORPUS_METRICS:
                statistics = [corpus_metric(name).statistics(text, targets) for text in texts]
                cells[name + STATISTICS] = list(map(sum, zip(*statistics, strict=True)))
            elif name in MATCHES:
                values = [max(MATCHES[name](text, target) for target in targets) for text in texts]
                cells[name] = fmean(values) if self._several_outputs else values[0]
                rights |= {name: list(map(bool, values))} if name in RIGHT_OR_WRONG else {}
            elif name == JUDGE:
                readable = [each.value for each in answered.verdicts if each.value is not None]
                cells[name], rights[name] = (
                    fmean(readable) if readable else None,
                    list(map(_is_right, answered.verdicts)),
                )
            else:
                cells[name], rights[name] = pass_at(self._args.passes[name], len(passed), sum(passed)), passed
        first = next(iter(rights.values()), [None])
        return cells, False if False in first else None if None in first else True

    def _counts(self, answered: Answered, predictions: Sequence[str | None]) -> dict[str, int]:
        completions, replies = answered.completions, [each.reply for each in answered.verdicts]
        needs_a_number = "number_match" in self._args.wanted
        return {
            "total": len(completions),
            "cut_off": sum(each.finish_reason == "length" for each in completions),
            "not_extracted": sum(each is None or (needs_a_number and as_number(each) is None) for each in predictions),
            "unfinished_reasoning": sum(each is None for each in answered.answers),
            "unopened_reasoning": answered.unopened_reasoning,
            "unreadable_verdicts": sum(each.value is None for each in answered.verdicts),
            "truncated": int(any(each.truncated for each in completions)),
            "prompt_tokens": sum(each.prompt_tokens for each in completions),
            "output_tokens": sum(each.output_tokens for each in completions),
            "judge_prompt_tokens": sum(each.prompt_tokens for each in replies),
            "judge_output_tokens": sum(each.output_tokens for each in replies),
        }


def _is_right(verdict: Verdict) -> bool | None:
    """A number says so only if it is 0, since 1 is the worst on a scale from 1 to 5."""
    return bool(verdict.value) if isinstance(verdict.value, bool) or verdict.value == 0 else None
