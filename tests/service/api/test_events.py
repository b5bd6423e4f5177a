"""The events route on its own, without Ray."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from fastapi import FastAPI, routing, sse
from fastapi.testclient import TestClient

from muster_service.api import auth, caching, events
from muster_service.api.problems import handle_errors
from muster_service.store import endings


@pytest.fixture
def http(store):
    scheduler = SimpleNamespace(ending_of=lambda _: nullcontext(asyncio.Event()))
    app = FastAPI()
    app.state.backend = backend = SimpleNamespace(database=store.database, scheduler=scheduler, admin_token="admin")
    app.add_middleware(auth.Authenticate, backend=backend)
    app.add_middleware(caching.NoStore)
    handle_errors(app)
    app.include_router(events.router, prefix="/v1")
    return TestClient(app, headers={"Authorization": "Bearer admin"})


def test_a_refusal_has_its_own_status_and_no_stream(http, store):
    assert http.get("/v1/jobs/nobody/events").status_code == 404
    assert http.get(f"/v1/jobs/{store.add()}/events?wait=-1").status_code == 422


def test_an_ended_job_gives_one_event_that_may_not_be_stored_or_buffered(http, store):
    job = store.do(endings.cancel, store.add())
    reply = http.get(f"/v1/jobs/{job.id}/events")
    assert reply.text == f"event: state\ndata: {job.model_dump_json()}\n\n"
    assert (reply.headers["cache-control"], reply.headers["x-accel-buffering"]) == ("no-store", "no")


def test_a_silent_stream_gets_comments_until_its_wait_is_over(http, store, monkeypatch):
    assert sse._PING_INTERVAL == 15, "docs/http.md promises a comment after 15 s of silence"
    monkeypatch.setattr(routing, "_PING_INTERVAL", 0.01)
    messages = http.get(f"/v1/jobs/{store.add()}/events?wait=0.3").text.split("\n\n")[:-1]
    assert sum(each.startswith("event: state\n") for each in messages) == 1
    assert {each for each in messages if not each.startswith("event: state\n")} == {": ping"}
