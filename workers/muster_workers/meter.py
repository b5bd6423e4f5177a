"""A rank's progress, written by its work and read by whoever watches it."""

from collections.abc import Iterator
from contextlib import contextmanager


class Meter:
    def __init__(self) -> None:
        self.done = 0
        self.total: int | None = None
        self.unit: str | None = None
        self.beats = 0
        self.waiting = False

    def expect(self, total: int, unit: str) -> None:
        """Say how much there is to do, over all ranks."""
        self.total, self.unit = total, unit

    def advance(self, amount: int) -> None:
        self.done += amount
        self.beat()

    def beat(self) -> None:
        """Show that the rank is not frozen, though it has finished nothing that counts."""
        self.beats += 1

    @contextmanager
    def waiting_for_peers(self) -> Iterator[None]:
        """While a rank waits here, another rank is to blame for any stall."""
        self.waiting = True
        try:
            yield
        finally:
            self.beat()
            self.waiting = False
