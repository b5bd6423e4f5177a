"""Fits Python's collector and glibc's allocator to the work at hand."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_SELDOM = 50_000
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """Run the garbage collector less often in a block that makes many lasting objects, as importing torch does.

    Not with `gc.freeze`, which would move each job's garbage to where a warm rank never collects it.
    """
    thresholds = gc.get_threshold()
    if thresholds[0] == _SELDOM:  # within another such block, which may be another thread's and end first
        yield
        return
    gc.set_threshold(_SELDOM)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Make glibc keep freed blocks, or each layer of a model would return its pages and fault them in again."""
    _tune({_M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**28, _M_TOP_PAD: 2**26})
    try:
        yield
    finally:
        _tune({_M_TRIM_THRESHOLD: 2**26, _M_TOP_PAD: 2**17})  # where glibc would have ended up by itself
        trim_heap()


def trim_heap() -> None:
    """Return the free pages of every thread's arena to the system. By itself glibc returns only those at the top."""
    if _glibc:
        _glibc.malloc_trim(0)


def return_freed_memory() -> None:
    """Make glibc return large blocks to the system once freed. Otherwise each thread's arena keeps its peak."""
    _tune({_M_MMAP_THRESHOLD: 2**19})


def _tune(options: dict[int, int]) -> None:
    if _glibc:
        for option, value in options.items():
            _glibc.mallopt(option, value)
