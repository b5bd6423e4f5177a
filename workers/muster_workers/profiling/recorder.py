"""Records each collective of this process.

It hooks c10d's operators in torch's dispatcher, through which every call goes, also those that DDP makes from C++.
No other operator is touched, and nothing is left once the block ends.
"""

import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey

MOST_CALLS = 500_000

_UNRESOLVED_AT_MOST = 256


class _Operator(NamedTuple):
    op: str
    sized_by: int = 0
    """The argument whose tensors give the size."""
    for_each_rank: bool = False
    """They are only one rank's piece of it."""


_OPERATORS = {
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_"), _Operator("all_reduce")),
    **dict.fromkeys(
        ("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
        _Operator("all_gather"),
    ),
    **dict.fromkeys(
        ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"), _Operator("reduce_scatter", 1)
    ),
    **dict.fromkeys(("alltoall_", "alltoall_base_"), _Operator("all_to_all", 1)),
    **dict.fromkeys(("gather_", "gather_into_tensor_"), _Operator("gather", 1, for_each_rank=True)),
    **dict.fromkeys(("recv_", "recv_any_source_"), _Operator("recv")),
    "scatter_": _Operator("scatter", for_each_rank=True),
    "broadcast_": _Operator("broadcast"),
    "reduce_": _Operator("reduce"),
    "send": _Operator("send"),
    "barrier": _Operator("barrier"),
}
_PLUMBING = (
    str(Path(torch.__file__).parent),
    *(str(Path(__file__).parents[1] / name) for name in ("collectives", "launched.py", "profiling", "rank")),
    "<frozen",
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass(slots=True)
class Call:
    op: str
    location: str
    bytes: int
    members: tuple[int, ...]
    """The ranks that take part."""
    channel: str
    """With `members`, it names the queue in which the ranks' calls meet, one by one."""
    started: float
    """In seconds since 1970."""
    seconds: float | None = None


class Recording(NamedTuple):
    calls: list[Call]
    dropped: int


class Recorder:
    def __init__(self, depth: int) -> None:
        """`depth` is how many of the program's frames name a call's site."""
        self._depth = depth
        self._calls: list[Call] = []
        self._dropped = 0
        self._members: dict[str, tuple[int, ...]] = {}
        self._awaited: dict[int, tuple[dist.Work, Callable[[], None]]] = {}
        self._on_device: list[tuple[Call, torch.Event, torch.Event]] = []
        self._since_1970 = time.time() - time.perf_counter()

    def __enter__(self) -> Self:
        self._library = torch.library.Library("c10d", "IMPL")
        for name, operator in _OPERATORS.items():
            if packet := getattr(torch.ops.c10d, name, None):  # some are new
                self._library.impl(
                    name, partial(self._run, packet.default, operator), "BackendSelect", with_keyset=True
                )
        self._wait = wait = dist.Work.wait

        def noting_wait(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
            finished = wait(work, *args, **kwargs)
            if awaited := self._awaited.pop(id(work), None):
                awaited[1]()
            return finished

        dist.Work.wait = noting_wait  # type: ignore[assignment]
        return self

    def __exit__(self, *_: object) -> None:
        dist.Work.wait = self._wait  # type: ignore[method-assign]
        self._library._destroy()

    def recording(self) -> Recording:
        """A call whose end was never seen is left with no time."""
        self._resolve(len(self._on_device))
        return Recording(self._calls, self._dropped)

    def _run(self, overload: Any, operator: _Operator, keys: Any, *args: Any, **kwargs: Any) -> Any:
        below = keys.remove(DispatchKey.BackendSelect) & torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
        tensors = _flattened(args[operator.sized_by])
        if any(each.is_meta for each in tensors):  # torch.compile is tracing
            return overload.redispatch(below, *args, **kwargs)
        if len(self._calls) >= MOST_CALLS:
            self._dropped += 1
            return overload.redispatch(below, *args, **kwargs)
        self._calls.append(call := self._described(operator, args, tensors))
        device = tensors[0].device if tensors and operator.op != "barrier" else torch.device("cpu")
        end = partial(self._end, call) if device.type == "cpu" else self._timed_on(device, call)
        call.started = self._now()
        result = overload.redispatch(below, *args, **kwargs)
        self._when_done(result[-1] if isinstance(result, tuple) else result, end, operator.op)
        return result

    def _described(self, operator: _Operator, args: tuple[Any, ...], tensors: list[Tensor]) -> Call:
        place = next(place for place, each in enumerate(args) if isinstance(each, torch.ScriptObject))
        group = dist.ProcessGroup.unbox(args[place])
        if (name := group.group_name) not in self._members or len(self._members[name]) != group.size():
            self._members[name] = _members_of(group)
        members, channel = self._members[name], str(name)
        size = sum(each.nbytes for each in tensors) * (len(members) if operator.for_each_rank else 1)
        if operator.op in ("send", "recv"):
            own, (*peer, tag) = members[group.rank()], args[place + 1 :]
            ends = (own, *(members[each] for each in peer))
            members, channel = ends if operator.op == "send" else ends[::-1], f"{channel} tag {tag}"
        return Call(operator.op, _location(self._depth), 0 if operator.op == "barrier" else size, members, channel, 0)

    def _when_done(self, boxed: Any, end: Callable[[], None], op: str) -> None:
        if boxed is None or (work := dist.Work.unbox(boxed)) is None:  # the back end ran it in the caller's own stream
            end()
            return
        # Gloo has no future for these, and finishes a reduce-scatter only when it is waited for.
        if op not in ("send", "recv"):
            try:
                work.get_future().add_done_callback(lambda _: end())
                return
            except RuntimeError:
                pass
        self._awaited[id(work)] = work, end

    def _end(self, call: Call) -> None:
        call.seconds = self._now() - call.started

    def _timed_on(self, device: torch.device, call: Call) -> Callable[[], None]:
        """An accelerator's future completes at once, in a stream that waits for the work. So events time it."""
        start, stop = (torch.Event(device, enable_timing=True) for _ in range(2))
        start.record(torch.accelerator.current_stream(device))

        def end() -> None:
            stop.record(torch.accelerator.current_stream(device))
            self._on_device.append((call, start, stop))
            if len(self._on_device) > _UNRESOLVED_AT_MOST and self._on_device[0][2].query():
                self._resolve(1)

        return end

    def _resolve(self, count: int) -> None:
        for call, start, stop in (self._on_device.pop(0) for _ in range(count)):
            stop.synchronize()
            call.seconds = start.elapsed_time(stop) / 1000

    def _now(self) -> float:
        return self._since_1970 + time.perf_counter()


def _members_of(group: dist.ProcessGroup) -> tuple[int, ...]:
    try:
        return tuple(dist.get_process_group_ranks(group))
    except KeyError:  # made without torch.distributed's help
        return tuple(range(group.size()))


def _flattened(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else [each for part in tensors for each in _flattened(part)]


def _location(depth: int) -> str:
    """The innermost frames that are the program's own."""
    # An accelerator's backward pass runs on a thread that has none, while the main one waits in `backward`.
    places = _own_frames(sys._getframe(), depth) or _own_frames(
        sys._current_frames().get(threading.main_thread().ident or 0), depth
    )
    return sys.intern(" < ".join(places) or "unknown")


def _own_frames(frame: FrameType | None, depth: int) -> list[str]:
    places: list[str] = []
    while frame and len(places) < depth:
        if name := _own_name(frame.f_code.co_filename):
            places.append(f"{name}:{frame.f_lineno} ({frame.f_code.co_name})")
        frame = frame.f_back
    return places


@cache
def _own_name(file: str) -> str | None:
    """From the nearest folder on the import path."""
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    if is_standard or any(file == each or file.startswith((f"{each}/", f"{each} ")) for each in _PLUMBING):
        return None
    roots = [root for root in sys.path if root and file.startswith(f"{root}/")]
    return file[len(max(roots, key=len)) + 1 :] if roots else file
