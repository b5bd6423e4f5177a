"""Several jobs that refer to each other by name: in `after`, and as `job://NAME`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from muster import Client, Job, MusterError, RequestError
from muster._sdk.requests import resolved
from muster.wire.base import Params
from muster.wire.fields import field_at
from muster.wire.jobs import JobInfo
from muster.wire.requests import JobRequest, parse, parse_job, refusal, with_jobs_replaced
from muster.wire.tasks import find_task

Request = dict[str, Any]


class _UncheckedParams(Params, extra="allow"):
    """The params of a task that is not installed here. The service may have it as a plug-in, and will judge them."""


def check(requests: Sequence[Request], *, are_all: bool = False) -> list[JobRequest[Params]]:
    """Validate the requests without a service. With `are_all`, there is no other job that they could refer to."""
    parsed: list[JobRequest[Any]] = []
    names = [request.get("name") for request in requests]
    for place, request in enumerate(requests):
        with _naming(requests, place):
            body = resolved(with_jobs_replaced(request, lambda _: "id"), Path())
            task = field_at(body, "params.task") or field_at(body, "params.job.params.task")
            is_unchecked = not are_all and isinstance(task, str) and find_task(task) is None
            parsed.append(parse(JobRequest[_UncheckedParams], body) if is_unchecked else parse_job(body))
            for name in _referred_to(request) if are_all else ():
                if name not in names or len(requests) == 1:
                    raise refusal("--local", f"its service is new, so it has no job {name!r:.80}")
    _in_order(requests)
    return parsed


def dry_run(client: Client | None, requests: Sequence[Request]) -> Iterator[JobInfo | JobRequest[Params]]:
    """Yield each job as the service would make it, or only its request if there is no service or it has parents."""
    for place, parsed in enumerate(check(requests, are_all=client is None)):
        with _naming(requests, place):
            yield parsed if client is None or _parents(requests[place], requests) else client.dry_run(requests[place])


def submit(client: Client, requests: Sequence[Request], idempotency_key: str | None) -> Iterator[tuple[int, Job[Any]]]:
    """Submit the jobs, parents first, and yield each with its request's place.

    If one is refused, the earlier ones are cancelled, unless a key lets a second run go on from there.
    """
    ids: dict[Any, str] = {}
    made: list[Job[Any]] = []
    for place in _in_order(requests):
        request = requests[place]
        key = f"{idempotency_key}/{place}" if idempotency_key and len(requests) > 1 else idempotency_key
        try:
            with _naming(requests, place):
                made.append(
                    client.submit(with_jobs_replaced(request, lambda name: ids.get(name, name)), idempotency_key=key)
                )
        except (MusterError, OSError):
            for job in () if idempotency_key else reversed(made):  # with a key, the next run takes them up
                with suppress(MusterError):
                    job.cancel()
            raise
        ids[request.get("name")] = made[-1].id
        yield place, made[-1]


def _in_order(requests: Sequence[Request]) -> list[int]:
    try:
        return list(
            TopologicalSorter({place: _parents(each, requests) for place, each in enumerate(requests)}).static_order()
        )
    except CycleError as error:
        raise MusterError(
            f"These jobs wait for each other: {', '.join(requests[each]['name'] for each in error.args[1][1:])}"
        ) from None


def _parents(request: Request, requests: Sequence[Request]) -> list[int]:
    parents = []
    for name in _referred_to(request) if len(requests) > 1 else ():
        parents += (places := [place for place, each in enumerate(requests) if each.get("name") == name])
        if len(places) > 1:
            raise MusterError(f"{len(places)} jobs are named {name!r}, and another refers to that name")
    return parents


def _referred_to(request: Request) -> list[str]:
    names: list[str] = []

    def note(name: str) -> str:
        names.append(name)
        return name

    with_jobs_replaced(request, note)
    return names


@contextmanager
def _naming(requests: Sequence[Request], place: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if len(requests) == 1:
            raise
        raise MusterError(f"job {requests[place].get('name') or place + 1} of the file: {error}") from None
