"""Nightly billing: charge each subscription within its customer's rate limit, then send one summary."""

from contextvars import ContextVar
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from uuid import UUID

import sentry_sdk
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

from scheduler import EventSpec, GiveUp, Scheduler, call, current_run
from scheduler.integrations import opentelemetry, sentry


@dataclass(frozen=True)
class Subscription:
    id: UUID
    customer: str
    price: Decimal


# In place of a query. One large customer comes first.
SUBSCRIPTIONS = [
    Subscription(UUID(int=number), customer, Decimal("9.90"))
    for number, customer in enumerate(["large"] * 5 + ["small", "closed"])
]

# A real site exports its spans to a collector. Sentry sends nothing until you set SENTRY_DSN.
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(ConsoleSpanExporter(out=open("spans.txt", "a"))))  # noqa: SIM115
trace.set_tracer_provider(provider)
sentry_sdk.init()

cron = Scheduler()
opentelemetry.instrument(cron)
sentry.instrument(cron, check_ins=True)
billing_run: ContextVar[int] = cron.carry(ContextVar("billing_run"))


@cron.hook(crontab="0 2 * * *", catch_up=True)
def bill() -> None:
    run = current_run()
    day = run.scheduled_for.date()
    billing_run.set(run.id)
    charges: list[EventSpec] = [
        {"args": [each, day], "key": f"{each.id}:{day}", "lock_name": f"customer:{each.customer}"}
        for each in SUBSCRIPTIONS
    ]
    cron.schedule_many(charge, charges, then=call(send_summary, day))


@cron.hook(concurrency=16, rate="2/s", rate_by="lock_name", retries=5)
def charge(subscription: Subscription, day: date) -> None:
    if subscription.customer == "closed":
        raise GiveUp("the account is closed")
    print(f"billing run {billing_run.get()}: charged {subscription.customer} {subscription.price} for {day:%d %b}")


@cron.hook
def send_summary(day: date) -> None:
    group = current_run().group
    assert group is not None
    print(f"billing run {billing_run.get()}: {group.succeeded} of {group.total} charged, {group.failed} failed")
