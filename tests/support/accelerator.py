"""Runs jobs on this machine's GPUs, or else on the stand-in, in processes apart from the caller's."""

import gc
import multiprocessing
import os
import signal
import sys
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from types import SimpleNamespace

from tests.support import stand_in

_LONGEST_CALL_S = 120

_here = SimpleNamespace(ranks=None)


class Accelerator:
    """Has the methods `succeed` and `refuse` of a `Ranks`, whose rank 0 is a process of its own."""

    def __init__(self, store):
        import torch  # not above, since rank 0 imports this module before it has the stand-in on its path

        self.is_real = torch.cuda.is_available()
        self.type, self.count = ("cuda", torch.cuda.device_count()) if self.is_real else (stand_in.DEVICE_TYPE, 2)
        self.first, self.of_rank = f"{self.type}:0", f"{self.type}:{{rank}}"
        self._rank_0 = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._started = self._rank_0.submit(_start, str(store), self.is_real)
        self.succeed, self.refuse = (partial(self.call, _of_ranks, name) for name in ("succeed", "refuse"))

    def call(self, function, *arguments, **options):
        """Call the function in rank 0's process. If it hangs, all ranks are killed, and later calls fail at once."""
        group = self._started.result()
        running = self._rank_0.submit(function, *arguments, **options)
        try:
            return running.result(_LONGEST_CALL_S)
        except AssertionError as error:  # It holds the job's error, and the other process's frames add nothing.
            raise error from None
        finally:
            if not running.done():
                os.killpg(group, signal.SIGKILL)

    @contextmanager
    def with_memory(self, size):
        """Leave rank 0 only so many bytes of the first device, beside those that no model holds."""
        self.call(_limit_memory, size)
        try:
            yield
        finally:
            self.call(_limit_memory, None)

    def close(self):
        with suppress(BrokenExecutor):
            self.call(_of_ranks, "close")
        self._rank_0.shutdown()


def memory(name, index=0):
    """Return a figure of `torch.accelerator`, such as `memory_reserved`."""
    import torch

    return getattr(torch.accelerator, name)(index)


def in_an_executor(device, kind, params, libraries):
    """Run a job in a process from the fork server, as an actor does. Return the outcome, and whether it forked."""
    import psutil

    from muster_workers.base.launching import Launcher
    from muster_workers.executor.handle import Executor
    from tests.support.ranks import settings_of

    ranks, address = _here.ranks, _here.ranks.fork_server.address
    job, settings = ranks.assignment(kind, params), settings_of(0, 1, [device], 2, ranks.node_folder / "executor")
    with closing(Executor(Launcher(address), settings, environment=dict(os.environ), libraries=libraries)) as executor:
        outcome = executor.run(job, executor.prepare(job, None), sys.executable)
        process = psutil.Process(executor.pid)
        return outcome, process.cmdline() == process.parent().cmdline()


def _start(store, is_real):
    """Set up rank 0, and return the process group that it and the other ranks are in."""
    os.setpgid(0, 0)
    if not is_real:
        os.environ |= stand_in.environment()
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        sys.path.insert(0, str(stand_in.SITE))  # multiprocessing has given this process its parent's path
    gc.disable()
    import transformers.modeling_utils  # noqa: F401

    from muster_workers.kinds.analyze import measuring
    from tests.support.ranks import Ranks

    measuring._WARM_UP, measuring._TIMED = (0, 3, 3), (0, 10, 10)  # No test here needs a steady time.
    gc.freeze()  # as the fork server does, or each job's collection would take a second
    gc.enable()
    _here.ranks = Ranks(store, threads=2, model_cache_bytes=10**9, lists_saved_files=False)
    return os.getpid()


def _of_ranks(method, *arguments, **options):
    return getattr(_here.ranks, method)(*arguments, **options)


def _limit_memory(size):
    import torch

    from tests.support.ranks import leave_group

    leave_group()
    gc.collect()
    torch.accelerator.empty_cache()
    limit = size and torch.accelerator.memory_reserved(0) + size
    if torch.accelerator.current_accelerator().type == "cuda":
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info(0)[1] if limit else 1.0, 0)
    else:
        from stand_in_accelerator.memory import CAPACITY
        from stand_in_accelerator.runtime import allocators

        allocators[0].capacity = limit or CAPACITY
