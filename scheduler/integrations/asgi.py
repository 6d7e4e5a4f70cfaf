"""For FastAPI, Starlette and any other ASGI framework with a lifespan."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from scheduler.app import Scheduler, services_of
from scheduler.domain.filtering import Queues, check_queues
from scheduler.domain.times import SECOND, Duration, parse_duration
from scheduler.web.spawn.spawner import Spawner


@asynccontextmanager
async def running(
    cron: Scheduler, *, interval: Duration = 1, drain: Duration | None = None, queues: Queues | None = None
) -> AsyncIterator[None]:
    """Makes passes in the background, with ``async def`` callbacks on this loop. Leaving it drains."""
    spawner = Spawner(cron, interval=interval, drain=drain, queues=queues)
    registry = services_of(cron).registry
    check_queues(registry, spawner.only)
    before, registry.loop = registry.loop, asyncio.get_running_loop()
    try:
        if spawner.enabled:
            spawner.open()
            await asyncio.to_thread(
                services_of(cron).start, parse_duration(interval, "interval") / SECOND, spawner.only
            )
        yield
    finally:
        await spawner.shut_down()
        registry.loop = before
