"""What is done to a transcript before its words are compared."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache

_APOSTROPHES = re.compile("[\N{RIGHT SINGLE QUOTATION MARK}\N{MODIFIER LETTER APOSTROPHE}]")
_OUTSIDE_A_WORD = re.compile(r"(?<!\w)'|'(?!\w)")


def _basic(text: str) -> str:
    """Lower the case, and put a space for all punctuation and symbols but an apostrophe within a word."""
    text = _APOSTROPHES.sub("'", unicodedata.normalize("NFKC", text).lower())
    kept = (" " if unicodedata.category(each)[0] in "PS" and each != "'" else each for each in text)
    return _OUTSIDE_A_WORD.sub(" ", "".join(kept))


@cache
def _whispers() -> Callable[[str], str]:
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    return EnglishTextNormalizer({})


def normalized(text: str, method: str) -> str:
    return " ".join((_basic(text) if method == "basic" else _whispers()(text) if method == "english" else text).split())
