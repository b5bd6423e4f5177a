"""The outbox of webhooks, on a real database and a real receiver."""

import asyncio

import pytest
import sqlalchemy as sa

from muster.errors import BadRequest
from muster_service.controllers.webhooks import MOST_TRIES, deliver
from muster_service.store import deletions, endings, schema, webhooks
from tests.support.ports import free_port
from tests.support.webhooks import SECRET, Receiver


def try_once(store, networks=("127.0.0.1/32",)):
    """Make the next try without its pause, and return the pause before the one after."""
    store.do(
        lambda connection: connection.execute(schema.webhooks.update().values(due_at=schema.webhooks.c.due_at * 0))
    )
    for delivery in store.do(webhooks.claim, 9, 600):
        assert store.do(webhooks.claim, 9, 600) == []
        asyncio.run(deliver(store.database, delivery, list(networks)))
    return store.do(lambda connection: connection.scalar(sa.select(schema.webhooks.c.due_at - webhooks.Now())))


def test_a_call_is_signed_and_tried_again_with_its_id_until_it_gets_2xx(store, site):
    receiver = Receiver(site, 500, 307, 404, 200)
    job_id = store.add(name="naïve \u2028", notify=receiver.notify)
    assert (try_once(store), receiver.calls) == (None, [])
    store.publish(store.claim(job_id))
    assert [try_once(store) for _ in range(3)] == pytest.approx([1, 2, 4], abs=0.9)
    assert dict(store.get(job_id).notification) == {"state": "pending", "tries": 3, "error": "It answered 404"}
    assert (try_once(store), try_once(store), store.get(job_id).notification.state) == (None, None, "delivered")
    job = store.get(job_id).model_dump(mode="json") | {"notification": {"state": "pending", "tries": 0, "error": None}}
    assert receiver.events == [{"type": "job.ended", "timestamp": job["finished_at"], "data": job}] * 4
    assert len({headers["webhook-id"] for headers, _ in receiver.calls}) == 1
    shown = store.do(lambda connection: connection.scalar(sa.select(sa.cast(schema.requests.c.request, sa.Text))))
    assert (SECRET[6:] in shown, "a-secret-path" in shown) == (False, False)


def test_a_cancelled_job_is_announced_although_it_is_deleted_first(store, site):
    job_id = store.add(notify=(receiver := Receiver(site)).notify)
    store.do(endings.cancel, job_id), store.do(endings.cancel, job_id), store.do(deletions.delete, job_id)
    try_once(store)
    assert [event["data"]["state"] for event in receiver.events] == ["cancelled"]


def test_it_is_given_up_after_410_a_forbidden_address_or_a_day(store, site):
    def outcome(notify, tries=0, **options):
        store.do(endings.cancel, job_id := store.add(notify=notify))
        store.do(lambda connection: connection.execute(schema.webhooks.update().values(tries=tries)))
        assert try_once(store, **options) is None
        assert store.get(job_id).notification.state == "failed"
        return store.get(job_id).notification.error

    assert outcome(Receiver(site, 410).notify) == "It answered 410"
    assert "nor in MUSTER_ALLOW_NETWORKS" in outcome((guarded := Receiver(site)).notify, networks=())
    assert guarded.calls == []
    assert "Cannot connect" in outcome({"url": f"http://127.0.0.1:{free_port()}/", "secret": SECRET}, MOST_TRIES - 1)


@pytest.mark.parametrize(
    "change", [{"url": "ftp://a.example"}, {"secret": "hunter2 hunter2 hunter2"}, {"secret": "whsec_YQ=="}]
)
def test_a_malformed_webhook_is_refused_without_being_quoted(store, change):
    with pytest.raises(BadRequest, match=f"notify.{next(iter(change))}: must be") as refusal:
        store.add(notify={"url": "https://a.example", "secret": SECRET} | change)
    assert next(iter(change.values())) not in str(refusal.value)
