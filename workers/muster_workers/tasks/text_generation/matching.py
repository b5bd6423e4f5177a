"""Finds the answer in a text, and scores one answer against one that is right."""

import re
from collections import deque
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any

from muster_workers.metrics.answers import overlap, words_of

_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3}){1,30}|\d{1,100})"
_NUMBER = re.compile(
    rf"([-+]?)[$€£]?((?:{_DIGITS}(?:\.\d{{1,100}})?|\.\d{{1,100}})(?:[eE][-+]?\d{{1,3}})?|\d{{1,100}}/[1-9]\d{{0,99}})"
)


def extracted(pattern: str | None, text: str) -> str | None:
    """Return the last match, or its first group if it has any. Of alternatives, that is the first that took part.

    An empty match is none, or `(.*)` would find only the nothing at the text's end.
    """
    if pattern is None:
        return text
    for last in deque((each for each in re.finditer(pattern, text) if each[0]), maxlen=1):
        return next((group for group in last.groups() if group is not None), None) if last.groups() else last[0]
    return None


def as_number(text: str) -> Fraction | None:
    """Read a number as English writes it, with any currency sign before it and any punctuation after it."""
    found = _NUMBER.fullmatch(text.strip().rstrip(".,").replace("\N{MINUS SIGN}", "-"))
    return Fraction(found[1] + found[2].replace(",", "")) if found else None


def exact_match(answer: str, right: str) -> bool:
    return answer == right


def number_match(answer: str, right: str) -> bool:
    return (number := as_number(answer)) is not None and number == as_number(right)


def f1(answer: str, right: str) -> float:
    """Return SQuAD's F1 of the two bags of words, which ignores case, punctuation and English articles."""
    return overlap(words_of(answer), words_of(right), of_nothing=float(bool(answer) == bool(right)))


def rouge_l(answer: str, right: str) -> float:
    return float(_rouge_scorer().score(right, answer)["rougeL"].fmeasure)


@cache
def _rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # It imports NLTK, which takes a second.

    return RougeScorer(["rougeL"])


MATCHES: dict[str, Callable[[str, str], float]] = {
    each.__name__: each for each in (exact_match, number_match, f1, rouge_l)
}
RIGHT_OR_WRONG = ("exact_match", "number_match")
