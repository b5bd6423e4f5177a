"""The order in which people expect names."""

import re


def natural_order(text: str) -> list[tuple[int, str]]:
    """Return a key by which `epoch2` comes before `epoch10`."""
    parts = re.split(r"([0-9]+)", text)
    return [(len(part.lstrip("0")), part.lstrip("0")) if place % 2 else (0, part) for place, part in enumerate(parts)]
