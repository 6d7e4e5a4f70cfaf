"""An async hook that runs until the server stops."""

import asyncio
import threading

from shop.models import Order

from scheduler.app import services_of
from scheduler.integrations.django import cron


@cron.hook(every="1h")
async def slow():
    print("on the main thread:", threading.current_thread() is threading.main_thread())
    while not services_of(cron).dispatcher.stopped:
        await asyncio.sleep(0.02)
    await Order.objects.acreate()
