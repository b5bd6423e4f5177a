"""Events, the async client, and notebooks."""

import asyncio
import json
import threading
from itertools import pairwise

import pytest
from jupyter_client.manager import run_kernel

import muster
from tests.support.jobs import ENDLESS, QUICK


def test_events_give_the_job_at_once_then_its_progress_and_last_its_end(service):
    job = service.client.netcheck(**ENDLESS, workers=1, name="a\u2028b")
    events = []
    with service.http.stream("GET", f"/v1/jobs/{job.id}/events") as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        for name, data in pairwise(reply.iter_lines()):
            if name.startswith("event: "):
                events.append((name.removeprefix("event: "), json.loads(data.removeprefix("data: "))))
                if sum(name == "progress" and data["done"] > 0 for name, data in events) == 2:
                    job.cancel()
    assert (events[0][0], events[0][1]["name"]) == ("state", "a\u2028b")
    files_bytes = sum(each.size for each in job.artifacts())  # A cancelled job's files come after its end.
    name, last = events[-1]
    assert last["stored_bytes"] in (0, files_bytes)
    assert (name, last | {"stored_bytes": files_bytes}) == ("state", service.http.get(f"/v1/jobs/{job.id}").json())
    done = [data["done"] for name, data in events if name == "progress"]
    assert done == sorted(done)
    with pytest.raises(muster.WaitTimeout):
        service.client.netcheck(workers=999).wait(0.3, progress=True)


def test_many_async_waits_hold_no_thread_and_can_be_cancelled(service):
    async def main():
        async with muster.AsyncClient(service.url, service.token) as client:
            parked = await client.netcheck(workers=999)
            threads, waits = threading.active_count(), [asyncio.create_task(parked.wait()) for _ in range(120)]
            job = await client.download(urls=["not a url"], max_failure_rate=1, workers=1, labels={"test": "async"})
            assert [each.state async for each in job.events()][-1] == "succeeded"
            assert (await job.wait()).result.failed == 1
            assert threading.active_count() < threads + 5
            assert [line async for line in job.follow_logs()] == (await job.logs()).splitlines()
            assert (await job.read_table("00000.parquet"))["error_class"].to_pylist() == ["bad_url"]
            [listed] = await client.jobs(label="test=async")
            assert (await listed.refresh()) is listed
            with pytest.raises(muster.MusterError, match="Only `evaluate` and `predict`"):
                await listed.predictions()

            waits.pop().cancel()
            follower = await client.netcheck(workers=999, after=parked)
            assert (await parked.cancel()).state == "cancelled"
            assert {type(each) for each in await asyncio.gather(*waits, return_exceptions=True)} == {
                muster.JobCancelled
            }
            with pytest.raises(muster.JobFailed, match="dependency_failed"):
                await follower.wait(60)

    asyncio.run(main())


def test_a_notebook_gets_a_bar_that_is_updated_and_then_the_report(service, tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("MUSTER_HOME", str(service.home.path))
    cell = f"import muster\nmuster.Client().netcheck(**{QUICK}, workers=1).wait(progress=True)"
    messages = []
    with run_kernel() as kernel:
        assert kernel.execute_interactive(cell, output_hook=messages.append, timeout=120)["content"]["status"] == "ok"
    shown = [(each["msg_type"], each["content"]["data"]["text/html"]) for each in messages if "data" in each["content"]]
    assert (shown[0][0], "<progress" in shown[0][1]) == ("display_data", True)
    assert (shown[-2][0], "succeeded" in shown[-2][1]) == ("update_display_data", True)
    assert "<iframe sandbox " in shown[-1][1]
    assert "Bus bandwidth by size" in shown[-1][1]
