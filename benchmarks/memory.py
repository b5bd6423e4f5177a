from pathlib import Path


def megabytes(pid, field):
    """As the kernel has it: `VmRSS` is what the process holds now, and `VmHWM` its peak."""
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6
