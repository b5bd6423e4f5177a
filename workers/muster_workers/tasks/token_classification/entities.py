"""Finds the entities that a sentence's tags mark, by the rules of conlleval and of seqeval's default mode."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

OUTSIDE = "O"

_PREFIXED = re.compile(r"([BIESLUM])[-_](.+)", re.DOTALL)
_AS_IOBES = {"L": "E", "U": "S", "M": "I"}


class Entity(NamedTuple):
    type: str
    start: int
    end: int
    """The position after its last word."""


def parts_of(tag: str) -> tuple[str, str]:
    """Return a tag's prefix, if it has one, and its type."""
    return (_AS_IOBES.get(found[1], found[1]), found[2]) if (found := _PREFIXED.fullmatch(tag)) else ("", tag)


def types_in(tags: Iterable[str]) -> set[str]:
    return {parts_of(tag)[1] for tag in tags} - {OUTSIDE}


def entities_in(tags: Sequence[str], *, joins_bare_tags: bool = True) -> list[Entity]:
    """Return the entities. An I- that continues nothing begins one, and so IOB1, IOB2, IOBES and BILOU all work.

    Without `joins_bare_tags`, each word whose tag has no prefix stands alone, as parts of speech do.
    """
    found: list[Entity] = []
    is_open = False
    for position, (prefix, kind) in enumerate(map(parts_of, tags)):
        prefix = prefix or ("I" if joins_bare_tags else "S")
        if kind == OUTSIDE:
            is_open = False
            continue
        if is_open and prefix in "IE" and found[-1].type == kind:
            found[-1] = found[-1]._replace(end=position + 1)
        else:
            found.append(Entity(kind, position, position + 1))
        is_open = prefix in "BI"
    return found
