"""How SQuAD compares an answer with a right one."""

import re
import string
from collections import Counter
from collections.abc import Sequence

_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


def words_of(answer: str) -> list[str]:
    """Return the words in lower case, without punctuation and English articles."""
    return _ARTICLE.sub(" ", answer.lower().translate(_WITHOUT_PUNCTUATION)).split()


def overlap(ours: Sequence[str], theirs: Sequence[str], *, of_nothing: float = 1) -> float:
    """Return the F1 of two bags of words."""
    words = len(ours) + len(theirs)
    return 2 * (Counter(ours) & Counter(theirs)).total() / words if words else of_nothing
