"""Has Ray install a job's pip requirements, in a runtime environment on the rank's node."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import ray
from ray.exceptions import RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from muster_workers.failures import BadInput

_INSTALL_TIMEOUT_S = 1800
_PIPS_LAST_WORDS = 1500


@ray.remote(num_cpus=0)
class _Holder:
    """Ray may remove an environment that no worker uses."""

    def python(self) -> str:
        return sys.executable


def python_with(requirements: list[str], *, until: ExitStack, beat: Callable[[], None]) -> str:
    """The rank itself stays as it is, so a warm gang serves any requirements."""
    holder_type: Any = _Holder
    holder = holder_type.options(
        runtime_env={"pip": requirements, "config": {"setup_timeout_seconds": _INSTALL_TIMEOUT_S}},
        scheduling_strategy=NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False),
    ).remote()
    until.callback(ray.kill, holder)
    print(f"Installing {len(requirements)} requirement(s), unless this node has them already")
    answer = holder.python.remote()
    while not ray.wait([answer], timeout=1)[0]:
        beat()
    try:
        return str(ray.get(answer))
    except RuntimeEnvSetupError as error:
        raise BadInput(f"Cannot install `pip`: ...{str(error)[-_PIPS_LAST_WORDS:]}") from None
