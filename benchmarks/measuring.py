"""What the benchmarks share: clocks, memory, and a verdict on each target."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from tests.support.ports import free_port

PEERS = Path(__file__).with_name("peers")


def timed(action, *args, **kwargs):
    """Call the action, and return the seconds that it took."""
    started = time.perf_counter()
    action(*args, **kwargs)
    return time.perf_counter() - started


def megabytes(pid, field):
    """Return a field of the process's status in MB: `VmRSS` is its resident memory now, and `VmHWM` its peak."""
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def peaks_of_ranks(job):
    """Wait for a running job, and return each rank's peak resident memory in MB."""
    pids, peaks = [rank.pid for rank in job.ranks], [0] * len(job.ranks)
    with ThreadPoolExecutor(1) as waiter:
        ended = waiter.submit(job.wait)
        while not wait([ended], 0.02).done:
            for rank, pid in enumerate(pids):
                with suppress(OSError, IndexError):  # its process has ended
                    peaks[rank] = megabytes(pid, "VmHWM")
    ended.result()
    return peaks


def cpu_share(process, seconds=10):
    """Return the share of one core that the process uses over the next `seconds`."""
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return (sum(process.cpu_times()[:2]) - before) / seconds


def torchrun(script, *args, ranks=2):
    """Run a script of `peers` under torchrun, and return its output."""
    rendezvous = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *rendezvous]
    return subprocess.run([*command, PEERS / script, *args], check=True, capture_output=True, text=True).stdout


def meets(what, figure, *, least=None, most=None):
    is_met = figure >= least if most is None else figure <= most
    target = f"at least {least:g}" if most is None else f"at most {most:g}"
    print(f"{'met   ' if is_met else 'MISSED'} {what}: {figure:.3g}, against {target}", flush=True)
    return is_met
