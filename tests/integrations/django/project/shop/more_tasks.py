import asyncio
import os
import sys
import time

from django.db import transaction
from reusable.interface import task
from shop.models import Order

from scheduler import Snooze, current_run
from scheduler.integrations.django.tasks import policies

snoozed = []


@task
@policies(timeout=0.05)
async def slow():
    await asyncio.sleep(60)


@task
@policies(timeout=0.05, retries=1)
def late():
    while not current_run().cancelled:
        time.sleep(0.01)


@task(takes_context=True)
def snoozes(context):
    if not snoozed:
        snoozed.append(1)
        raise Snooze(0.001)
    return [context.task_result.id, context.attempt]


@task(takes_context=True)
@policies(every="hourly")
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
