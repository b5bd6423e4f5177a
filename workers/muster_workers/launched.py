"""`python -m muster_workers.launched`: the process in which a `run` job's script or function runs.

It imports torch only if it must, since a script may set variables for it first.
"""

import importlib
import json
import pickle
import runpy
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from muster_workers import handover

_OWN_FILES = (__file__, "<frozen runpy>", "<frozen importlib._bootstrap>", "<frozen importlib._bootstrap_external>")


def main(folder: Path) -> None:
    order = json.loads((folder / handover.ORDER).read_bytes())
    sys.path[0] = order["root"]
    try:
        with ExitStack() as ending:
            if order["profile_depth"]:
                _profile(folder, order["profile_depth"], ending)
            if order["script"]:
                sys.argv = [order["script"], *order["args"]]
                runpy.run_path(order["script"], run_name="__main__")
            else:
                _call(order["function"], order["kwargs"], folder)
    except Exception as error:
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if frame.filename not in _OWN_FILES]
        text = "".join(report.format())
        handover.write(folder / handover.RAISED, json.dumps([f"{type(error).__name__}: {error}", text]).encode())
        print(text, end="", file=sys.stderr)
        sys.exit(1)


def _profile(folder: Path, depth: int, ending: ExitStack) -> None:
    from muster_workers.profiling.recorder import Recorder

    recorder = Recorder(depth)
    ending.callback(lambda: handover.write(folder / handover.CALLS, pickle.dumps(recorder.recording())))
    ending.enter_context(recorder)


def _call(reference: str, kwargs: dict[str, Any], folder: Path) -> None:
    module, _, name = reference.partition(":")
    function = getattr(importlib.import_module(module), name)
    import torch.distributed as dist

    from muster_workers import rank

    rank.init()
    handover.write(folder / handover.RETURNED, json.dumps(handover.as_json(function(**kwargs))).encode())
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(handover.folder() or Path())
