"""Reads and sets a field of JSON by its dotted path, such as `params.columns.input` or `params.args.0`."""

from collections.abc import Iterator, Mapping
from typing import Any


def with_field(whole: Any, path: str, value: Any) -> Any:
    """Return a copy in which the field has the value. Raises `ValueError` if nothing could hold the field."""

    def within(holder: Any, names: list[str]) -> Any:
        if not names:
            return value
        name, *rest = names
        if _has_item(holder, name):
            return [within(item, rest) if place == int(name) else item for place, item in enumerate(holder)]
        if not isinstance(holder := {} if holder is None else holder, Mapping):
            raise ValueError(f"cannot set {path}, since what would hold {name!r} is not a mapping")
        return {**holder, name: within(holder.get(name), rest)}

    return within(whole, path.split("."))


def field_at(whole: Any, path: str) -> Any:
    """Return the field's value, or None if there is no such field."""
    for name in path.split("."):
        whole = whole[int(name)] if _has_item(whole, name) else whole.get(name) if isinstance(whole, Mapping) else None
    return whole


def leaves(whole: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value that is no mapping and not None, after its path."""
    for name, value in whole.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value


def _has_item(holder: Any, name: str) -> bool:
    return isinstance(holder, list | tuple) and name.isdecimal() and int(name) < len(holder)
