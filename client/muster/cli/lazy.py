"""What commands need only once they run."""

from importlib import import_module
from typing import TYPE_CHECKING, Any


class _Module:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(import_module(self._name), attribute)


if TYPE_CHECKING:
    from muster.cli import display
else:
    display = _Module("muster.cli.display")

__all__ = ["display"]
