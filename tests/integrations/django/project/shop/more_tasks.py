import asyncio
import os
import sys
import time
from contextvars import ContextVar
from datetime import date
from decimal import Decimal
from uuid import UUID

from asgiref.sync import sync_to_async
from django.db import transaction
from django.utils.translation import get_language
from reusable.interface import task
from shop.models import Order

from scheduler import GiveUp, Snooze, current_run
from scheduler.integrations.django import cron
from scheduler.integrations.django.tasks import policies

snoozed = []


@task
@policies(timeout=2)  # Not before the signal that it has started.
async def slow():
    await asyncio.sleep(60)


@task
@policies(timeout=0.05, retries=1)
def late():
    while not current_run().cancelled:
        time.sleep(0.01)
    return "done"


@task(takes_context=True)
def snoozes(context):
    if not snoozed:
        snoozed.append(1)
        raise Snooze(0.001)
    return [context.task_result.id, context.attempt]


@task
async def snoozes_in_a_group():
    async with asyncio.TaskGroup():
        raise Snooze("1h")


@task(takes_context=True)
@policies(every="hourly", catch_up=True)
def hourly(context):
    return context.attempt


@task
@policies(lock_name="ledger")
def locked():
    pass


@task
async def count_orders():
    return await Order.objects.acount()


@task
def order_and_count():
    Order.objects.create(item="from a task")
    return [count_orders.enqueue().id, os.getpid()]


@task
def exits(status):
    sys.exit(status)


@task
def reads_then_writes():
    with transaction.atomic():
        count = Order.objects.count()
        time.sleep(0.002)
        Order.objects.create(item=f"after {count}")


@task(takes_context=True)
@policies(retries=3)
def typed(context, customer: UUID, amounts: list[Decimal], note=None, *, day: date):
    return repr([customer, amounts, note, day])


seen = []


def visit(order):
    seen.append(order.item)
    Order.objects.create(item="added meanwhile")


@task
def walks():
    for order in current_run().each(Order.objects.order_by("item").reverse()):
        visit(order)


@task
async def walks_async():
    async for order in current_run().each(Order.objects.filter(item__startswith="reader"), key=lambda each: each.id):
        await sync_to_async(visit)(order)


@task
def walks_in_its_own_order():
    by_item = Order.objects.filter(item__startswith="reader").order_by("item")
    return list(current_run().each(by_item.values_list("item", flat=True)))


@task(takes_context=True)
@policies(retries=5)
def gives_up_at_first(context):
    if context.attempt == 1:
        raise GiveUp("the account is closed")
    return context.task_result.id


@task
@policies(retries=5)
def cancels_itself():
    cron.cancel(current_run().hook)
    raise ValueError


@task
@policies(formerly="old.tasks.moved")
def moved():
    return "moved"


tenant = ContextVar("tenant", default=None)


@task
def tells_context():
    return [tenant.get(), get_language()]


@task
async def tells_context_async():
    return [tenant.get(), get_language()]
