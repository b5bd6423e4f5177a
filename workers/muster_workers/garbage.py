"""For work that makes many small objects, as importing torch does, in a process that holds a million."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_SELDOM = 50_000


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """Or else the collector would walk all of those again and again."""
    thresholds = gc.get_threshold()
    if thresholds[0] == _SELDOM:  # within another such block
        yield
        return
    gc.freeze()
    gc.set_threshold(_SELDOM)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()
