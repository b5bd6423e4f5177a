"""The SDK for asyncio.

A call that ends soon is the plain client's own, on a thread, with its signature and its docstring. Only what follows a
job runs on the event loop, so any number of waits hold no thread and can be cancelled.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, cast

import httpx

from muster._sdk.admin import Admin
from muster._sdk.client import Client
from muster._sdk.feeds import Events, Feed, LogLines, LongPolls
from muster._sdk.job import Job, job_path
from muster._sdk.job_view import JobView, R
from muster._sdk.options import ResourceOptions
from muster._sdk.progress import progress_bar
from muster._sdk.transport import RetryPolicy, Transport
from muster.wire.jobs import JobInfo

P = ParamSpec("P")
T = TypeVar("T")


def _threaded(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        given: Any = await asyncio.to_thread(method, self._plain, *args, **kwargs)
        if isinstance(given, list):
            return [AsyncJob(each, self._follower) if isinstance(each, Job) else each for each in given]
        return AsyncJob(given, self._follower) if isinstance(given, Job) else given

    return call


# For type checkers, which cannot see that `_threaded` turns a Job into an AsyncJob.


def _giving_a_job(
    method: Callable[Concatenate[Any, P], Job[R]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, "AsyncJob[R]"]]:
    return cast(Any, _threaded(method))  # type: ignore[no-any-return]


def _giving_jobs(
    method: Callable[Concatenate[Any, P], list[Job[Any]]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, list["AsyncJob[Any]"]]]:
    return cast(Any, _threaded(method))  # type: ignore[no-any-return]


class _Follower:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.http = httpx.AsyncClient(**transport.options)

    async def follow(self, feed: Feed[T]) -> AsyncIterator[T]:
        self._transport.check_open()
        retry_policy = RetryPolicy(self._transport)
        while request := feed.next_request():
            try:
                async with self.http.stream("GET", **request) as response:
                    if not response.is_success:
                        await response.aread()
                        await asyncio.sleep(retry_policy.after_reply(response))
                        continue
                    retry_policy = RetryPolicy(self._transport)
                    async for chunk in response.aiter_bytes():
                        for item in feed.take(chunk):
                            yield item
                for item in feed.finish():
                    yield item
            except httpx.TransportError as error:
                await asyncio.sleep(retry_policy.after_error(error))


class AsyncJob(JobView[R]):
    """A `Job` whose methods are awaited."""

    def __init__(self, plain: Job[R], follower: _Follower) -> None:
        self._plain = plain
        self._follower = follower
        self.dependents: list[AsyncJob[Any]] = [AsyncJob(each, follower) for each in plain.dependents]

    def _repr_html_(self) -> str:
        return self._plain._repr_html_()

    @property
    def info(self) -> JobInfo:
        return self._plain.info

    @info.setter
    def info(self, info: JobInfo) -> None:
        self._plain.info = info

    @property
    def page_url(self) -> str:
        return self._plain.page_url

    async def wait(self, timeout: float | None = None, *, progress: bool = False) -> Self:
        """Return the job once it has succeeded. Cancelling the wait leaves the job running."""
        feed = (Events if progress else LongPolls)(job_path(self.id), self.info, timeout)
        with progress_bar(enabled=progress) as show:
            show(self.info)
            async for info in self._follower.follow(feed):
                self.info = info
                show(info)
        self._raise_if_unsuccessful()
        return self

    async def events(self) -> AsyncIterator[JobInfo]:
        if self.state.ended:
            yield self.info
        async for info in self._follower.follow(Events(job_path(self.id), self.info, None)):
            self.info = info
            yield info

    def follow_logs(self, *, rank: int | None = None) -> AsyncIterator[str]:
        return self._follower.follow(LogLines(job_path(self.id), rank))

    async def refresh(self) -> Self:
        await asyncio.to_thread(self._plain.refresh)
        return self

    async def cancel(self) -> Self:
        await asyncio.to_thread(self._plain.cancel)
        return self

    async def retry(self, *, dependents: bool = False, **resources: Unpack[ResourceOptions]) -> "AsyncJob[R]":
        return AsyncJob(await asyncio.to_thread(self._plain.retry, dependents=dependents, **resources), self._follower)

    update = _giving_a_job(Job.update)
    pin = _giving_a_job(Job.pin)
    unpin = _giving_a_job(Job.unpin)
    share = _giving_a_job(Job.share)
    unshare = _giving_a_job(Job.unshare)
    delete = _threaded(Job.delete)
    logs = _threaded(Job.logs)
    artifacts = _threaded(Job.artifacts)
    read_artifact = _threaded(Job.read_artifact)
    checkpoints = _threaded(Job.checkpoints)
    read_checkpoint = _threaded(Job.read_checkpoint)
    save_checkpoint = _threaded(Job.save_checkpoint)
    read_table = _threaded(Job.read_table)
    predictions = _threaded(Job.predictions)
    samples = _threaded(Job.samples)
    save_artifacts = _threaded(Job.save_artifacts)


class AsyncAdmin:
    def __init__(self, plain: Admin) -> None:
        self._plain = plain

    create_token = _threaded(Admin.create_token)
    tokens = _threaded(Admin.tokens)
    revoke_token = _threaded(Admin.revoke_token)
    set_caps = _threaded(Admin.set_caps)
    caps = _threaded(Admin.caps)


class AsyncClient:
    """A `Client` whose methods are awaited. A submit that is cancelled may still make its job."""

    def __init__(self, url: str | None = None, token: str | None = None, *, retry_s: float = 60) -> None:
        self._plain = Client(url, token, retry_s=retry_s)
        self._follower = _Follower(self._plain._transport)
        self.url = self._plain.url
        self.admin = AsyncAdmin(self._plain.admin)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._plain.close()
        await self._follower.http.aclose()

    submit = _giving_a_job(Client.submit)
    analyze = _giving_a_job(Client.analyze)
    check = _giving_a_job(Client.check)
    download = _giving_a_job(Client.download)
    evaluate = _giving_a_job(Client.evaluate)
    predict = _giving_a_job(Client.predict)
    netcheck = _giving_a_job(Client.netcheck)
    run = _giving_a_job(Client.run)
    sweep = _giving_a_job(Client.sweep)
    gate = _giving_a_job(Client.gate)
    job = _giving_a_job(Client.job)
    jobs = _giving_jobs(Client.jobs)
    dry_run = _threaded(Client.dry_run)
    compare = _threaded(Client.compare)
    leaderboard = _threaded(Client.leaderboard)
    delete_jobs = _threaded(Client.delete_jobs)
    usage = _threaded(Client.usage)
    cluster = _threaded(Client.cluster)
    whoami = _threaded(Client.whoami)
    sign_in_link = _threaded(Client.sign_in_link)
    upload = _threaded(Client.upload)
    uploads = _threaded(Client.uploads)
    delete_upload = _threaded(Client.delete_upload)
