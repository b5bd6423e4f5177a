"""Calls the webhooks of ended jobs, as Standard Webhooks says: signed, at least once, and again after a failure."""

import asyncio
import hmac
import logging
import time
from base64 import b64encode
from http import HTTPStatus

from muster.wire.notify import Notification, key_in
from muster_service.settings import Settings
from muster_service.store import webhooks
from muster_service.store.database import Database, DatabaseUnavailable, retry_until_available
from muster_service.store.webhooks import Delivery
from muster_workers.base import logs

_log = logging.getLogger(__name__)

_POLL_S = 0.5
_AT_ONCE = 32
_TIMEOUT_S = 15
_LEASE_S = _TIMEOUT_S + 5
_LONGEST_PAUSE_S = 3600
MOST_TRIES = 36
"""The pauses double from a second to an hour, so these take about a day."""


async def keep_delivering(database: Database, settings: Settings) -> None:
    networks, calls = list(map(str, settings.allow_networks)), set[asyncio.Task[None]]()
    while True:
        try:
            if len(calls) < _AT_ONCE and await database.read(webhooks.any_is_due):
                for delivery in await database.write(webhooks.claim, _AT_ONCE - len(calls), _LEASE_S):
                    calls.add(call := asyncio.create_task(deliver(database, delivery, networks)))
                    call.add_done_callback(calls.discard)
        except DatabaseUnavailable:
            pass  # The scheduler's own loop logs it.
        except Exception:
            _log.exception("Cannot read the webhooks that are due")
        await asyncio.sleep(_POLL_S)


async def deliver(database: Database, delivery: Delivery, networks: list[str]) -> None:
    error, is_final = await _post(delivery, networks)
    outcome = Notification(state="delivered", tries=delivery.tries)
    if error:
        outcome = Notification(
            state="failed" if is_final or delivery.tries >= MOST_TRIES else "pending", tries=delivery.tries, error=error
        )
        with logs.about(job_id=delivery.job_id):
            _log.warning("Its webhook %s: %s", "is given up" if outcome.state == "failed" else "failed", error)
    pause_s = min(2 ** (delivery.tries - 1), _LONGEST_PAUSE_S)
    await retry_until_available(database.write, webhooks.settle, delivery.job_id, outcome, pause_s)


def signed_headers(delivery: Delivery) -> dict[str, str]:
    """The id is the same at each try, so that a receiver can drop a repeat. The time is new."""
    message_id, timestamp = f"msg_{delivery.job_id}", str(int(time.time()))
    digest = hmac.digest(key_in(delivery.secret), f"{message_id}.{timestamp}.{delivery.body}".encode(), "sha256")
    return {
        "Content-Type": "application/json",
        "User-Agent": "muster (webhook)",
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{b64encode(digest).decode()}",
    }


async def _post(delivery: Delivery, networks: list[str]) -> tuple[str | None, bool]:
    """Return why the call failed, if it did, and whether another would be in vain. No message has the URL's path."""
    # aiohttp is slow to import.
    from yarl import URL

    from muster_workers.net.errors import from_exception
    from muster_workers.net.guard import AddressGuard
    from muster_workers.net.routes import Routes

    routes = Routes(AddressGuard(networks), 1, None)
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            await routes.prepare(url := URL(delivery.url))
            async with await routes.post(url, signed_headers(delivery), delivery.body.encode()) as reply:
                status = reply.status
        return None if 200 <= status < 300 else f"It answered {status}", status == HTTPStatus.GONE
    except TimeoutError:
        return f"It did not answer within {_TIMEOUT_S} s", False
    except Exception as error:
        cause = from_exception(error)
        return cause.message, cause.error_class in ("blocked_address", "bad_url")
    finally:
        await routes.close()
