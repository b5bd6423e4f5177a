"""Rounds numbers for people without changing what they say."""

from collections.abc import Sequence
from typing import Any

_PERFECT = (1, 100)
_DIGITS = 5
_MOST_DIGITS = 17


def rounded(numbers: Sequence[float], digits: int, sign: str = "") -> list[str]:
    """Write numbers that are read together, such as a value and its interval, to `digits` significant digits or more.

    They get more where two that differ would look the same, or one would look like a perfect score of 1 or 100.
    """
    for precision in range(digits, _MOST_DIGITS + 1):
        texts = [_written(number, precision, sign) for number in numbers]
        shown = [float(text.replace(",", "")) for text in texts]
        flatters = any(abs(each) in _PERFECT and each != number for each, number in zip(shown, numbers, strict=True))
        if not flatters and len(set(shown)) >= len(set(numbers)):
            break
    return texts


def _written(number: float, digits: int, sign: str) -> str:
    whole_digits = len(f"{abs(number):.0f}") if abs(number) < 1e15 else 0
    return f"{number + 0.0:{sign},.{max(digits, whole_digits)}g}"  # adding 0.0 drops the sign of -0.0


def readable(value: Any, sign: str = "") -> str:
    match value:
        case None:
            return "undefined"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return rounded([value], _DIGITS, sign)[0]
        case dict():
            return ", ".join(f"{name} {readable(item)}" for name, item in value.items() if item is not None)
        case _:
            return str(value)


def with_range(value: float | None, interval: Sequence[float] | None, sign: str = "") -> tuple[str, str]:
    if not (interval and isinstance(value, float)):
        return readable(value, sign), ""
    middle, low, high = rounded([value, *interval], _DIGITS, sign)
    return middle, f"({low} to {high})"
