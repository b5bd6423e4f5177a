"""A stand-in accelerator, which computes on the CPU but refuses what a GPU would. It shows misplaced tensors.

torch loads it in any process that has `site/` on its path, as it loads an NPU's back end. That cannot be undone, so
pytest's own process never gets it. Its code is a package of its own, since importing `tests.support` changes the
environment.
"""

from pathlib import Path

from tests.support.python_path import python_path_with

DEVICE_TYPE = "standin"
SITE = Path(__file__).with_name("site")


def environment():
    """Return the variables with which a new process, and all that it starts, has the stand-in as its accelerator.

    It has two devices, or as many as CUDA_VISIBLE_DEVICES lists.
    """
    return python_path_with(SITE)
