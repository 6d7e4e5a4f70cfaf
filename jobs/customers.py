"""Copies customers from a CRM: many at a time, never one customer twice at once, and within the CRM's rate limit.

A record is fetched, then written. Were two copies for one customer to overlap, the slower would write an old
record over a newer one. The event's lock name prevents that.
"""

import json
from http import HTTPStatus
from typing import Any
from urllib.error import HTTPError
from urllib.request import urlopen

from jobs import settings
from jobs.app import cron
from jobs.site import customers, fenced, open_site
from scheduler import EventSpec, Snooze

_TIMEOUT_SECONDS = 20
_USUAL_WAIT_SECONDS = 30
_LONGEST_WAIT_SECONDS = 3600


@cron.hook("customers_sync_all", every="hourly", queue="crm")
def sync_all_customers() -> None:
    if settings.crm_url() == settings.DEFAULT_CRM.as_uri() and not settings.DEFAULT_CRM.exists():
        return
    cron.schedule_many(sync_customer, [_event(customer_id) for customer_id in _fetch("customers.json")])


@cron.hook("customer_sync", concurrency=8, rate="10/s", retries=3, backoff=["10s", "5m", "1h"], queue="crm")
def sync_customer(customer_id: int) -> None:
    record = _fetch(f"customers/{customer_id:d}.json")
    row = {"id": customer_id, "name": record["name"], "plan": record["plan"]}
    with open_site() as engine, fenced(engine) as connection:
        # Read first: on MySQL, updating a missing row locks its gap, and two new customers would deadlock.
        this = customers.c.id == customer_id
        is_known = connection.execute(customers.select().where(this)).first() is not None
        connection.execute((customers.update().where(this) if is_known else customers.insert()).values(row))


def customer_changed(customer_id: int) -> None:
    """What the site does when the CRM reports a change: that customer goes ahead of the hourly round."""
    cron.schedule(sync_customer, **_event(customer_id) | {"priority": 0}, if_exists="replace")


def _event(customer_id: int) -> EventSpec:
    if type(customer_id) is not int:
        raise ValueError(f"a customer's id must be a whole number, not {customer_id!r}")
    # The key keeps one event waiting for each customer. The lock name also keeps out cron.lock() and other hooks.
    return {"args": [customer_id], "key": str(customer_id), "lock_name": f"customer:{customer_id}"}


def _fetch(path: str) -> Any:
    try:
        with urlopen(f"{settings.crm_url()}/{path}", timeout=_TIMEOUT_SECONDS) as answer:
            return json.load(answer)
    except HTTPError as error:
        with error:
            if error.code != HTTPStatus.TOO_MANY_REQUESTS:
                raise
            wait = error.headers.get("Retry-After", "").strip()
        raise Snooze(min(int(wait), _LONGEST_WAIT_SECONDS) if wait.isdecimal() else _USUAL_WAIT_SECONDS) from None
